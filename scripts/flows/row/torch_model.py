"""What the unmodified transformers model computes in fp32. Each record is computed once."""

from collections.abc import Sequence
from dataclasses import astuple, dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np

from edgeproof import machine
from edgeproof.compare.noise import Rounding
from edgeproof.console import chatter_to, progress
from edgeproof.steps.step import Step
from edgeproof.storage.arrays import Arrays
from edgeproof.storage.keys import code_key, content_key
from edgeproof.storage.store import CaseKey, Store
from flows.models.language import LanguageModel
from flows.sources.checkpoints import Source
from flows.sources.weights import shards

OPTIONS = 5
COMPUTED = "cache/records"


@dataclass(frozen=True)
class Wanted:
    """A record's `hidden` states [T, D] after the final norm, the likeliest next tokens (`options`)
    and their `option_logits`. `extras` may ask for all the last position's `logits`, and for
    `layers` [layers + 1, T, D], from before the final norm."""

    ids: tuple[int, ...]
    extras: frozenset[str] = frozenset()

    @property
    def key(self) -> CaseKey:
        digest = content_key(ids=self.ids)
        return CaseKey(digest[:32], digest)


def weights_key(step: Step, source: Source) -> str:
    """Of the files that are loaded, in the order of their names."""
    index = list(source.folder.glob("*.safetensors.index.json"))
    files = sorted([source.folder / "config.json", *shards(source.folder), *index])
    return content_key(files=[step.input(path) for path in files])


class TorchModel:
    """Results are stored under the hash of the weights, whatever the graph's length."""

    def __init__(self, step: Step, source: Source) -> None:
        self._source, self._quiet = source, partial(chatter_to, step.log())
        versions = [machine.package_version(name) for name in ("torch", "transformers")]
        key = content_key(of=[weights_key(step, source), versions, machine.cpu(), code_key()])
        self._store = Store(step.root / COMPUTED / key[:20])
        self._store.write_session(1, {"load_seconds": None})

    @cached_property
    def decoder(self) -> Any:
        with self._quiet():
            from flows.row.layerwise import Layerwise

            if self._source.config.is_supported:
                return Layerwise(self._source, self._quiet)
            return LanguageModel(self._source, self._quiet, needs_head=False)

    def read(self, wanted: Wanted) -> Arrays | None:
        entry = self._entry(wanted)
        return self._store.outputs(wanted.key, entry) if entry else None

    def _entry(self, wanted: Wanted) -> dict[str, Any] | None:
        entry = self._store.entry(wanted.key)
        return entry if entry and wanted.extras <= entry["outputs"].keys() else None

    def __getitem__(self, wanted: Wanted) -> Arrays:
        while not (found := self.read(wanted)):
            self.compute([wanted])
        return found

    def compute(self, wanted: Sequence[Wanted], label: str = "") -> None:
        extras: dict[tuple[int, ...], frozenset[str]] = {}
        for one in wanted:
            if not self._entry(one):  # what is stored for another length stays
                stored = (self._store.entry(one.key) or {}).get("outputs", {})
                extras[one.ids] = one.extras.union(extras.get(one.ids, ()), stored)
        missing = [Wanted(*item) for item in extras.items()]
        with progress(label, len(missing)) as advance:
            while missing:
                size = self.decoder.batch_size([len(one.ids) for one in missing[:512]])
                self._compute_batch(missing[:size])
                del missing[:size]
                advance(size)

    def _compute_batch(self, batch: Sequence[Wanted]) -> None:
        records, with_layers = [one.ids for one in batch], ["layers" in one.extras for one in batch]
        saved = self._store.folder / f"{content_key(of=[records, with_layers])[:32]}.npz"
        for one, found in zip(
            batch, self.decoder.compute(records, with_layers, saved), strict=True
        ):
            logits = found["logits"] if "logits" in one.extras else found.pop("logits")
            options = np.argsort(-logits, kind="stable")[:OPTIONS]
            found |= {"options": options, "option_logits": logits[options]}
            self._store.commit(one.key, found, {"session": 1})
        saved.unlink(missing_ok=True)

    def own_rounding(self, records: Sequence[Sequence[int]]) -> list[Rounding]:
        """How far each record's hidden states lie from float64's. Empty if that cannot be run."""
        wanted = [Wanted(tuple(ids)) for ids in records]
        keys = {one: CaseKey(f"{one.key.id} float64", one.key.input_key) for one in wanted}
        if missing := [one for one in keys if not self._store.entry(keys[one])]:
            try:
                exact = self.decoder.in_float64([one.ids for one in missing])
            except (RuntimeError, MemoryError):  # or a layer that computes in float32 by itself
                return []
            for one, theirs in zip(missing, exact, strict=True):
                ours = self[one]["hidden"]
                found = astuple(Rounding.between(ours, theirs, np.isfinite(ours)))
                self._store.commit(keys[one], {"rounding": np.array(found)}, {"session": 1})
        stored = (self._store.read(keys[one]) or {} for one in wanted)
        return [Rounding(*found["rounding"].tolist()) for found in stored]
