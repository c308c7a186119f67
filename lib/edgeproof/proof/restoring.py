"""Write the restored graph: the checkpoint's weights in place of the rounded ones, and no rounding
of activations. It is kept in cache/proofs/, with what was found of each weight."""

import json
import math
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from edgeproof.backends.registry import backend_of, is_graph, read_graph
from edgeproof.console import progress
from edgeproof.errors import StepError
from edgeproof.graphs import Graph
from edgeproof.graphs.quantized import (
    InFloat,
    NotUnderstood,
    Places,
    Quantized,
    Quantizer,
    Reading,
    has_only_powers_of_two,
)
from edgeproof.graphs.settings import SETTING, SWITCHES, Setting
from edgeproof.proof.biases import Correction
from edgeproof.proof.checkpoint import Checkpoint, float_constants
from edgeproof.proof.fp32_weights import changed_matrices
from edgeproof.proof.neighbours import module_of_each_quantizer, quantizer_before_each, tables
from edgeproof.proof.restorer import Restorer
from edgeproof.proof.weights import Measured, is_matrix, lost_matrices
from edgeproof.recording.model_file import model_file
from edgeproof.storage import strict_json
from edgeproof.storage.files import HashedFile, atomic_folder, exclusive, relative, sha256_file
from edgeproof.storage.keys import code_key, content_key
from edgeproof.storage.safetensors import StoredTensor

FACTS = "weights.json"
TUNED = "edgeproof:tuned"  # in a graph's metadata: the fingerprints of what we tuned
_MOST_IN_TABLES = 0.1  # of a graph's values


@dataclass(frozen=True)
class Weights:
    """Where a model's own weights lie, each file with its hash."""

    files: dict[Path, str] = field(default_factory=dict)
    why_none: str = "the model's weights were not at hand"

    @classmethod
    def of(cls, reference: Path, about: dict[str, Any], given: Sequence[Path] = ()) -> "Weights":
        """Those that are given; or else those that the reference points to, if they are intact."""
        if given:
            return cls({file: _hash_with_its_data(file) for file in given})
        with suppress(LookupError, TypeError, ValueError):
            listed = {}
            for entry in about["weights"]:
                paths = [reference.parent / path for path in entry["paths"]] or [
                    model_file(reference)
                ]
                intact = (p for p in paths if p.is_file() and sha256_file(p) == entry["sha256"])
                if not (file := next(intact, None)):
                    return cls(why_none="the weights that the reference names are gone or changed")
                listed[file] = str(entry["sha256"])
            return cls(listed)
        return cls()


def _hash_with_its_data(file: Path) -> str:
    if not is_graph(file):
        return sha256_file(file)
    return content_key(files=list(map(sha256_file, read_graph(file).files)))


def pointers(files: Sequence[Path], reference: Path) -> list[dict[str, Any]]:
    """By which a reference finds its model's weights, whether it moves with them or alone."""
    return [
        {
            "paths": [relative(file, reference.parent), str(file.absolute())],
            "sha256": sha256_file(file),
        }
        for file in files
    ]


@dataclass(frozen=True)
class Restored:
    folder: Path
    facts: dict[str, Any]
    hashed: list[HashedFile]

    @classmethod
    def read(cls, folder: Path) -> "Restored":
        facts = strict_json.read_cached(folder / FACTS)
        hashed = [HashedFile.of(folder / name) for name in facts["files"]]
        if [file.sha256 for file in hashed] != list(facts["files"].values()):
            raise StepError(f"{folder} is damaged. Run the check again.")
        return cls(folder, facts, hashed)

    @property
    def measured(self) -> list[Measured]:
        return [Measured(**entry) for entry in self.facts["measured"]]

    @property
    def settings(self) -> list[Setting]:
        return [Setting(**entry) for entry in self.facts["settings"]]

    @property
    def corrections(self) -> list[Correction]:
        return [Correction(**entry) for entry in self.facts["corrections"]]

    def graph(self, like: Graph) -> Graph:
        main, *others = (file.path for file in self.hashed)
        return replace(
            without_own_inputs(read_graph(main, like.signature)), external_files=tuple(others)
        )


def without_own_inputs(graph: Graph) -> Graph:
    """A case feeds only those that the model has."""
    inputs = {
        name: x for name, x in graph.inputs.items() if not name.startswith((SETTING, SWITCHES))
    }
    return replace(graph, inputs=inputs)


@dataclass(frozen=True)
class Variant:
    """Another way to restore a graph, for when the plain one is not the model."""

    unfolded: Sequence[str] = ()  # the checkpoint's matrices that go back with no factor
    kept: Sequence[str] = ()  # and those that do not go back
    corrects_biases: bool = True
    reading: Reading = Reading()


def restore(
    root: Path,
    graph: Graph,
    hashes: Sequence[str],
    weights: Weights,
    variant: Variant | None = None,
) -> Restored:
    """`hashes` are those of the graph's files. Raises `NotUnderstood`.

    An fp32 graph in which nothing would change is not written again, and so has no files here.
    """
    variant = variant or Variant()
    with exclusive(folder := _folder(root, hashes, weights, variant)):
        with suppress(StepError, OSError, LookupError):
            return Restored.read(folder)
        with atomic_folder(folder) as partial:
            try:
                facts = _Restoration(graph, list(weights.files), variant).write(partial)
            except (ValueError, LookupError, TypeError) as error:  # a form that only runtimes take
                raise NotUnderstood(f"its rounded tensors cannot be read ({error})") from error
            hashed = [HashedFile.of(partial / name) for name in facts.pop("written")]
            facts.update(graph_sha256=hashes, files={f.path.name: f.sha256 for f in hashed})
            strict_json.write_cached(partial / FACTS, facts)
        moved = [replace(file, path=folder / file.path.name) for file in hashed]
        return Restored(folder, strict_json.plain(facts), moved)


def _folder(root: Path, hashes: Sequence[str], weights: Weights, variant: Variant) -> Path:
    made_of = {"graph": hashes, "weights": [*weights.files.values()], "variant": asdict(variant)}
    return root / "cache" / "proofs" / content_key(**made_of, code=code_key())[:20]


class _Restoration:
    def __init__(self, graph: Graph, files: Sequence[Path], variant: Variant) -> None:
        self._graph, self._variant, self._has_originals = graph, variant, bool(files)
        self._checkpoint = checkpoint = Checkpoint(files)
        self._is_fp32 = graph.inferred_precision == "fp32"
        changed = changed_matrices(graph, checkpoint) if self._is_fp32 and files else []
        self._copies: list[InFloat] = []
        if changed or not self._is_fp32 or variant.reading != Reading():
            self._copies = backend_of(graph).in_float(graph, variant.reading, changed)
        self._weights = [weight for copy in self._copies for weight in copy.weights]
        vectors = [stored.read().ravel() for stored in _fp32_vectors(graph)] if files else []
        self.restorer = Restorer(checkpoint, vectors, variant.unfolded, variant.kept)
        matrices = {weight.name for weight in self._weights if is_matrix(weight)}
        inputs: dict[str, Quantizer] = {}
        for copy in self._copies if variant.corrects_biases else ():
            inputs |= quantizer_before_each(copy, matrices)
        looked_up = {name for copy in self._copies for name in tables(copy, matrices)}
        self.restorer.plan(_with_progress(self._weights), inputs, looked_up)

    def write(self, folder: Path) -> dict[str, Any]:
        """Returns the facts."""
        restorer, measured = self.restorer, self.restorer.measured
        modules = {found.weight: found.name.rpartition(".")[0] for found in measured}
        replaced = [name for copy in self._copies for name in copy.replaced]
        lost = lost_matrices(self._checkpoint, measured, restorer.unpaired)
        facts = {
            "has_originals": self._has_originals,
            "measured": list(map(asdict, measured)),
            "corrections": list(map(asdict, restorer.corrections)),
            "lost": {name: why for name, why in lost.items() if name not in self._variant.kept},
            "nodes": {weight.name: list(weight.nodes) for weight in self._weights},
            "modules": module_of_each_quantizer(self._copies[0], modules) if self._copies else {},
            "steps_are_powers_of_two": any(
                has_only_powers_of_two(c.quantizers) for c in self._copies
            ),
            "replaced": replaced,
            "overflowed_biases": restorer.overflowed,
            "ours": self._our_fingerprints(),
            "unpaired_count": len(restorer.unpaired),
            "few_floats_are_unpaired": self._few_floats_are_unpaired(),
        }
        is_unchanged = self._is_fp32 and not replaced and all(m.is_on_grid for m in measured)
        paths, places = ([], {}) if is_unchanged else self._write_copies(folder)
        settings = {one.name: asdict(one) for copy in self._copies for one in copy.settings}
        return facts | {
            "written": list(
                dict.fromkeys([*paths, *sorted(file.name for file in folder.iterdir())])
            ),
            "unpaired": {w.name: places[w.name] for w in restorer.unpaired if w.name in places},
            "settings": list(settings.values()),
        }

    def _write_copies(self, folder: Path) -> tuple[list[str], Places]:
        if (needed := 4 * sum(self._graph.weights.values())) > shutil.disk_usage(folder).free:
            room = f"free {needed / 1e9:.1f} GB under cache/"
            raise NotUnderstood("its weights in fp32 do not fit on the disk", room)
        paths, places = [], Places()
        for copy in self._copies:
            path, own = copy.write(folder, self.restorer.values)
            if self.restorer.fp32_biases:
                _put_back(read_graph(path, self._graph.signature), self.restorer.fp32_biases)
            paths.append(path.name)
            places = own | places
        return paths, places

    def _our_fingerprints(self) -> Any:
        with suppress(LookupError, ValueError):
            return json.loads(self._copies[0].metadata[TUNED])
        return None

    def _few_floats_are_unpaired(self) -> bool:
        """Such as a table of sines, which a model computes and a converter stores."""
        unpaired = [weight for weight in self.restorer.unpaired if math.prod(weight.shape) > 1]
        count = sum(math.prod(weight.shape) for weight in unpaired)
        are_floats = all(weight.is_float for weight in unpaired)
        return are_floats and count <= _MOST_IN_TABLES * sum(self._graph.weights.values())


def _with_progress(weights: Sequence[Quantized]) -> Iterator[Quantized]:
    with progress("pairing the weights" if len(weights) > 200 else "", len(weights)) as advance:
        for weight in weights:
            yield weight
            advance(1)


def _fp32_vectors(graph: Graph) -> Iterator[StoredTensor]:
    for stored in float_constants(graph).values():
        is_a_vector = 1 < max(stored.shape, default=0) == math.prod(stored.shape) < 1 << 16
        if is_a_vector and stored.dtype == "F32":
            yield stored


def _put_back(graph: Graph, originals: Mapping[bytes, np.ndarray]) -> None:
    for stored in _fp32_vectors(graph):
        if (original := originals.get(stored.read().tobytes())) is not None:
            with stored.file.open("r+b") as stream:
                stream.seek(stored.offset)
                stream.write(original.astype(np.float32).tobytes())


def tuning_note(graph: Graph, originals: Sequence[Path]) -> str:
    """For the metadata of a graph that we quantized: which matrices we tuned, and from what."""
    with suppress(NotUnderstood):
        return json.dumps(fingerprints(_Restoration(graph, originals, Variant()).restorer.measured))
    return "[]"


def fingerprints(measured: Sequence[Measured]) -> list[Any]:
    return [found.fingerprint for found in measured if not found.is_on_grid]


def keep_for_noted_graph(root: Path, restored: Restored, noted: Graph, weights: Weights) -> None:
    """The note changes the graph's hash, but not its restored form, which the proof will need."""
    hashes = list(map(sha256_file, noted.files))
    with exclusive(folder := _folder(root, hashes, weights, Variant())):
        facts = {**restored.facts, "ours": fingerprints(restored.measured), "graph_sha256": hashes}
        strict_json.write_cached(restored.folder / FACTS, facts)
        shutil.rmtree(folder, ignore_errors=True)
        restored.folder.rename(folder)
