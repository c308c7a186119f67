"""Write a reference folder: PyTorch's hidden states and answers, also for perturbed records."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import astuple, dataclass
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import numpy as np

from edgeproof import machine
from edgeproof.compare import metrics
from edgeproof.compare.noise import Rounding
from edgeproof.console import chatter_to, excerpt
from edgeproof.errors import StepError
from edgeproof.steps.gates import Check
from edgeproof.steps.report import CaseCount
from edgeproof.steps.step import Step
from edgeproof.storage import strict_json
from edgeproof.storage.arrays import Arrays, write_arrays
from edgeproof.storage.files import atomic_folder, relative, write_bytes
from edgeproof.storage.keys import content_key
from edgeproof.storage.store import file_stem
from flows.inputs.texts import Text, read_texts
from flows.row import records
from flows.row.gates import NEAR_TIE, RED_ARM_MOVES
from flows.row.red_arms import RED_ARMS, ArmSearch
from flows.row.sizes import longest_recorded
from flows.row.torch_model import TorchModel, Wanted, weights_key
from flows.sources import checkpoints
from flows.sources.loading import load_tokenizer

SAMPLES = Path(__file__).resolve().parents[2] / "samples" / "records.jsonl"
QUESTION = "next_token"
RECORDS_WITH_LAYERS = 2
_OURS = ".recorded-by-edgeproof"


@dataclass(frozen=True)
class _Record:
    id: str
    source: str
    ids: list[int]
    text: str = ""


def record_rows(
    step: Step,
    model: str,
    texts_path: Path | None,
    length: int,
    kept_in: Path | None = None,
    column: str | None = None,
) -> None:
    step.input(texts_path or SAMPLES)
    texts = read_texts(texts_path or SAMPLES, column=column)
    source = checkpoints.resolve(model, step.root)
    latest, folder = records.Folder.of(step.root), records.Folder.of(step.root, kept_in)
    for place in (latest, folder):
        _refuse_foreign_reference(place)
    versions = {name: machine.package_version(name) for name in ("torch", "transformers")}
    origin = {"name": source.name, "revision": source.revision}
    if not source.revision:
        origin["folder"] = relative(source.folder, step.root)
    origin["weights_key"] = weights_key(step, source)
    key = content_key(
        model=source.hashes(step),
        texts=[(text.id, text.text) for text in texts],
        settings=[length, texts_path is None, origin, versions, machine.cpu()],
        to=relative(folder.path, step.root),
    )
    step.subject = source.subject(step, precision="fp32", length=length)
    header = {"versions": versions, "edgeproof_model": origin, "dtype": "float32"}

    def record() -> tuple[list[Path], None]:
        _Recorder(step, source, length).write(folder, texts, not texts_path, header)
        return _files(folder), None

    step.cached(key, record)
    if folder != latest:
        made = [step.output(path) for path in _files(folder)]
        step.cached(content_key(copy_of=made), lambda: _copy(folder, latest), quietly=True)
    written = records.read_records(step, length, folder)
    count = len(written.fitting)
    step.count = CaseCount(count, count, written.skipped)
    step.checks.append(Check("red_arms", len(written.red_arms), ">=", 1))
    step.fields.update(model=source.name, revision=source.revision, records=count)


def _refuse_foreign_reference(folder: records.Folder) -> None:
    """A reference made elsewhere may have taken hours, and cannot be rebuilt here."""
    arms = folder.red_arms
    foreign = [] if (folder.path / _OURS).exists() else list(folder.path.glob("*"))
    if arms.exists() and b'"edgeproof_model"' not in arms.read_bytes():
        foreign.append(arms)
    if foreign:
        raise StepError(
            f"{foreign[0]} was not recorded by edgeproof, and would be replaced. Move it away, or "
            "check against it with check_row.py."
        )


def _files(folder: records.Folder) -> list[Path]:
    listings = [folder.path / name for name in (_OURS, records.RECORDS, records.RED_RECORDS)]
    return [*listings, *sorted(folder.arrays.iterdir()), folder.red_arms]


@contextmanager
def _replacing(folder: records.Folder) -> Iterator[Path]:
    with atomic_folder(folder.path) as partial:
        (partial / _OURS).touch()
        (partial / "npz").mkdir()
        yield partial
        shutil.rmtree(folder.torch_check, ignore_errors=True)


def _copy(source: records.Folder, target: records.Folder) -> tuple[list[Path], None]:
    with _replacing(target) as partial:
        for file in _files(source)[:-1]:
            shutil.copyfile(file, partial / file.relative_to(source.path))
    write_bytes(target.red_arms, source.red_arms.read_bytes())
    return _files(target), None


class _Recorder:
    def __init__(self, step: Step, source: checkpoints.Source, length: int) -> None:
        self._length = length
        with chatter_to(step.log()):
            self._tokenizer = load_tokenizer(source)
        self._model = TorchModel(step, source)

    def write(
        self, folder: records.Folder, texts: list[Text], edges: bool, header: dict[str, Any]
    ) -> None:
        tokenized = [self._tokenized(text) for text in texts]
        tokenized += _edge_records(tokenized, self._length) if edges else []
        fitting = [record for record in tokenized if len(record.ids) <= self._length]
        if not fitting:
            raise StepError(f"no record has at most {self._length} tokens. Raise L, or add some.")
        informative = [record for record in fitting if 8 <= len(record.ids) <= 128] or fitting
        with_layers = informative[:RECORDS_WITH_LAYERS]
        search = ArmSearch(self._model, [record.ids for record in informative])
        wanted = [self._of(r, r in with_layers) for r in tokenized if self._is_computed(r)]
        self._model.compute([*wanted, *search.first_needs()], "reference")
        arms = self._red_arms(search, informative, {record.id.casefold() for record in tokenized})
        self._rounding = self._own_rounding(informative)
        with _replacing(folder) as partial:
            reds = [red for red, _ in arms]
            for name, group in ((records.RECORDS, tokenized), (records.RED_RECORDS, reds)):
                listed = [self._record(record, partial, record in with_layers) for record in group]
                document = {**header, "complete": True, "n_runs": len(listed), "rows": listed}
                strict_json.write(partial / name, document)
        pairs = {"edgeproof_model": header["edgeproof_model"], "arms": [arm for _, arm in arms]}
        strict_json.write(folder.red_arms, pairs)

    def _is_computed(self, record: _Record) -> bool:
        """A far longer record would cost minutes, and no check at this length reads it."""
        return len(record.ids) <= longest_recorded(self._length)

    def _of(self, record: _Record, with_layers: bool) -> Wanted:
        return Wanted(tuple(record.ids), frozenset(["layers"] if with_layers else []))

    def _own_rounding(self, tokenized: list[_Record]) -> dict[str, Rounding]:
        """For the first records, and for those that repeat most: equal tokens round alike."""
        repetitive = sorted(tokenized, key=lambda record: len(set(record.ids)) / len(record.ids))
        sample = {
            record.id: record.ids
            for record in tokenized[:RECORDS_WITH_LAYERS] + repetitive[:RECORDS_WITH_LAYERS]
        }
        return dict(zip(sample, self._model.own_rounding(list(sample.values())), strict=False))

    def _tokenized(self, text: Text) -> _Record:
        ids = self._tokenizer(text.text, verbose=False)["input_ids"]
        if not ids or max(ids) >= self._model.decoder.vocabulary:
            raise StepError(
                f"the record {text.id!r} gives no tokens, or ones that the model lacks. "
                "Remove it, or fix the model's tokenizer."
            )
        return _Record(text.id, "text", ids, excerpt(text.text))

    def _record(self, record: _Record, folder: Path, with_layers: bool) -> dict[str, Any]:
        listed = {
            "id": record.id,
            "arm": "text",
            "source": record.source,
            "tokens": len(record.ids),
            "text": record.text,
        }
        questions = []
        if self._is_computed(record):
            computed = self._model[self._of(record, with_layers)]
            if not np.isfinite(computed["hidden"]).all():
                raise StepError(f"PyTorch gives NaN or inf for {record.id!r}. Fix the model.")
            arrays = [
                ("last_hidden", computed["hidden"]),
                ("input_ids", np.array(record.ids, np.int64)),
            ]
            arrays += [("hidden_states", computed["layers"])] if with_layers else []
            own = self._rounding.get(record.id)
            facts = {"last_hidden": {"rounding": astuple(own)}} if own else {}
            write_arrays(
                folder / "npz" / f"{file_stem(f'{record.id}__text')}.npz", arrays, facts=facts
            )
            questions = [self._question(computed)] if self._model.decoder.is_whole else []
        return {**listed, "ids": record.ids, "questions": questions}

    def _question(self, computed: Arrays) -> dict[str, Any]:
        """The likeliest next tokens, where an error in the hidden state shows most."""
        options, logits = computed["options"], computed["option_logits"]
        probabilities = metrics.softmax(logits)
        margin = probabilities[0] - probabilities[1]
        return {
            "question_id": QUESTION,
            "type": "choice",
            "option_ids": self._tokenizer.convert_ids_to_tokens(options.tolist()),
            "option_token_ids": options,
            "logits": logits,
            "probs": probabilities,
            "argmax_index": 0,
            "top2_margin": margin,
            "near_tie": margin <= NEAR_TIE,
        }

    def _red_arms(
        self, search: ArmSearch, bases: list[_Record], taken: set[str]
    ) -> list[tuple[_Record, dict[str, Any]]]:
        tried = [(moved, bases[place], ids) for moved, place, ids in search.run()]
        tried.sort(key=lambda attempt: -attempt[0])
        informative = [attempt for attempt in tried if attempt[0] > 1.5 * RED_ARM_MOVES]
        arms = []
        for _, base, ids in informative[:RED_ARMS] or tried[:1]:
            name = f"red_{base.id}"
            while name.casefold() in taken:
                name = f"red_{name}"
            taken.add(name.casefold())
            question = QUESTION if informative and self._model.decoder.is_whole else None
            pair = {"arm_id": name, "base_id": base.id, "question_id": question}
            arms.append((_Record(name, "red_arm", ids), pair))
        return arms


def _edge_records(tokenized: list[_Record], length: int) -> list[_Record]:
    """Records of 1, L-1, L and more than L tokens, cut from the others laid end to end."""
    stream = [token for record in tokenized for token in record.ids]
    sizes = sorted({1, max(length - 1, 1), length, length + 1})
    return [
        _Record(f"edge_{size}", "edge", list(islice(cycle(stream), 7 * n, 7 * n + size)))
        for n, size in enumerate(sizes)
    ]
