"""Write a ref/ folder: PyTorch's hidden states and answers, also for perturbed records."""

from collections.abc import Iterator
from dataclasses import astuple, dataclass
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import numpy as np

from edgeproof import machine
from edgeproof.compare import metrics
from edgeproof.compare.gates import Check
from edgeproof.compare.noise import Rounding
from edgeproof.console import chatter_to, progress
from edgeproof.errors import StepError
from edgeproof.steps.report import CaseCount
from edgeproof.steps.step import Step
from edgeproof.storage import strict_json
from edgeproof.storage.arrays import write_arrays
from edgeproof.storage.files import atomic_folder, relative
from edgeproof.storage.keys import content_key
from edgeproof.storage.store import file_stem
from flows.models import hub
from flows.models.loading import load_tokenizer
from flows.models.texts import Text, read_texts
from flows.row import records
from flows.row.gates import NEAR_TIE, RED_ARM_MOVES

SAMPLES = Path(__file__).resolve().parents[2] / "samples" / "records.jsonl"
QUESTION = "next_token"
OPTIONS = 5
RED_ARMS = 3
RECORDS_WITH_LAYERS = 2
_OURS = ".recorded-by-edgeproof"
_CLEAR_MOVE = 0.2  # a perturbed record that moves a probability so far needs no better one


@dataclass(frozen=True)
class _Record:
    id: str
    source: str
    ids: list[int]


def record_rows(step: Step, model: str, texts_path: Path | None, length: int) -> None:
    step.input(texts_path or SAMPLES)
    texts = read_texts(texts_path or SAMPLES)
    source = hub.resolve(model)
    _refuse_foreign_reference(step.root)
    versions = {name: machine.package_version(name) for name in ("torch", "transformers")}
    origin = {"name": source.name, "revision": source.revision}
    if not source.revision:
        origin["folder"] = relative(source.folder, step.root)
    key = content_key(
        model=[step.input(path) for path in source.files()],
        texts=[(text.id, text.text) for text in texts],
        settings=[length, texts_path is None, origin, versions, machine.cpu()],
    )
    step.subject = {"model": source.name, "precision": "fp32", "length": length}
    header = {"versions": versions, "edgeproof_model": origin, "dtype": "float32"}
    step.cached(key, lambda: _Recorder(step, source, length).write(texts, not texts_path, header))
    written = records.read_records(step, length)
    count = len(written.fitting)
    step.count = CaseCount(count, count, written.skipped)
    step.checks.append(Check("red_arms", len(written.red_arms), ">=", 1))
    step.fields.update(model=source.name, revision=source.revision, records=count)


def _refuse_foreign_reference(root: Path) -> None:
    """A reference made elsewhere may have taken hours, and cannot be rebuilt here."""
    arms = root / records.RED_ARMS
    foreign = [] if (root / "ref" / _OURS).exists() else list((root / "ref").glob("*"))
    if arms.exists() and b'"edgeproof_model"' not in arms.read_bytes():
        foreign.append(arms)
    if foreign:
        raise StepError(
            f"{foreign[0]} was not recorded by edgeproof, and would be replaced. Move it away, or "
            "check against it with check_row.py."
        )


class _Recorder:
    def __init__(self, step: Step, source: hub.Source, length: int) -> None:
        self._root, self._length, self._log = step.root, length, step.log()
        with chatter_to(self._log):
            from flows.row import torch_model

            self._tokenizer = load_tokenizer(source)
            self._model = torch_model.load_decoder(source)
        self._torch_model = torch_model

    def write(
        self, texts: list[Text], edges: bool, header: dict[str, Any]
    ) -> tuple[list[Path], None]:
        tokenized = [self._tokenized(text) for text in texts]
        tokenized += _edge_records(tokenized, self._length) if edges else []
        fitting = [record for record in tokenized if len(record.ids) <= self._length]
        if not fitting:
            raise StepError(f"no record has at most {self._length} tokens. Raise L, or add some.")
        informative = [record for record in fitting if 8 <= len(record.ids) <= 128] or fitting
        arms = self._red_arms(informative, {record.id.casefold() for record in tokenized})
        self._rounding = self._own_rounding(informative)
        with atomic_folder(self._root / "ref") as folder:
            (folder / _OURS).touch()
            reds = [red for red, _ in arms]
            with progress("reference", len(tokenized) + len(reds)) as advance:
                for name, group in ((records.RECORDS, tokenized), (records.RED_RECORDS, reds)):
                    listed = []
                    for record in group:
                        listed.append(
                            self._record(
                                record, folder, record in informative[:RECORDS_WITH_LAYERS]
                            )
                        )
                        advance(1)
                    document = {**header, "complete": True, "n_runs": len(listed), "rows": listed}
                    strict_json.write(folder / Path(name).name, document)
        pairs = {"edgeproof_model": header["edgeproof_model"], "arms": [arm for _, arm in arms]}
        strict_json.write(self._root / records.RED_ARMS, pairs)
        files = sorted(path for path in (self._root / "ref").rglob("*") if path.is_file())
        return [*files, self._root / records.RED_ARMS], None

    def _own_rounding(self, tokenized: list[_Record]) -> dict[str, Rounding]:
        """For the first records, and for those that repeat most: equal tokens round alike."""
        repetitive = sorted(tokenized, key=lambda record: len(set(record.ids)) / len(record.ids))
        sample = {
            record.id: record.ids
            for record in tokenized[:RECORDS_WITH_LAYERS] + repetitive[:RECORDS_WITH_LAYERS]
        }
        with chatter_to(self._log):
            found = self._torch_model.own_rounding(self._model, list(sample.values()))
        return dict(zip(sample, found, strict=False))

    def _tokenized(self, text: Text) -> _Record:
        ids = self._tokenizer(text.text, verbose=False)["input_ids"]
        if not ids or max(ids) >= self._model.get_input_embeddings().num_embeddings:
            raise StepError(
                f"the record {text.id!r} gives no tokens, or ones that the model lacks. "
                "Remove it, or fix the model's tokenizer."
            )
        return _Record(text.id, "text", ids)

    def _compute(self, ids: list[int], with_layers: bool = False) -> Any:
        with chatter_to(self._log):
            return self._torch_model.compute(self._model, ids, with_layers)

    def _record(self, record: _Record, folder: Path, with_layers: bool) -> dict[str, Any]:
        listed = {
            "id": record.id,
            "arm": "text",
            "source": record.source,
            "tokens": len(record.ids),
        }
        questions = []
        # A far longer record would cost minutes, and no check at this length reads it.
        if len(record.ids) <= max(2 * self._length, 512):
            computed = self._compute(record.ids, with_layers)
            if not np.isfinite(computed.hidden).all():
                raise StepError(f"PyTorch gives NaN or inf for {record.id!r}. Fix the model.")
            arrays = [
                ("last_hidden", computed.hidden),
                ("input_ids", np.array(record.ids, np.int64)),
            ]
            arrays += [("hidden_states", computed.layers)] if with_layers else []
            own = self._rounding.get(record.id)
            facts = {"last_hidden": {"rounding": astuple(own)}} if own else {}
            write_arrays(
                folder / "npz" / f"{file_stem(f'{record.id}__text')}.npz", arrays, facts=facts
            )
            questions = [self._question(computed.logits)] if self._model.is_whole else []
        return {**listed, "ids": record.ids, "questions": questions}

    def _question(self, logits: np.ndarray) -> dict[str, Any]:
        """The likeliest next tokens, where an error in the hidden state shows most."""
        options = _options(logits)
        probabilities = metrics.softmax(logits[options])
        margin = probabilities[0] - probabilities[1]
        return {
            "question_id": QUESTION,
            "type": "choice",
            "option_ids": self._tokenizer.convert_ids_to_tokens(options.tolist()),
            "option_token_ids": options,
            "logits": logits[options],
            "probs": probabilities,
            "argmax_index": 0,
            "top2_margin": margin,
            "near_tie": margin <= NEAR_TIE,
        }

    def _red_arms(
        self, bases: list[_Record], taken: set[str]
    ) -> list[tuple[_Record, dict[str, Any]]]:
        """Records with one token changed, picked so that PyTorch's own answer moves."""
        tried: list[tuple[float, _Record, list[int]]] = []
        for base in bases[:: max(len(bases) // (2 * RED_ARMS), 1)][: 2 * RED_ARMS]:
            moved, ids = self._best_change(base, bases)
            tried.append((moved, base, ids))
            if sum(moved > _CLEAR_MOVE for moved, _, _ in tried) == RED_ARMS:
                break
        tried.sort(key=lambda attempt: -attempt[0])
        informative = [attempt for attempt in tried if attempt[0] > 1.5 * RED_ARM_MOVES]
        arms = []
        for _, base, ids in informative[:RED_ARMS] or tried[:1]:
            name = f"red_{base.id}"
            while name.casefold() in taken:
                name = f"red_{name}"
            taken.add(name.casefold())
            question = QUESTION if informative and self._model.is_whole else None
            pair = {"arm_id": name, "base_id": base.id, "question_id": question}
            arms.append((_Record(name, "red_arm", ids), pair))
        return arms

    def _best_change(self, base: _Record, others: list[_Record]) -> tuple[float, list[int]]:
        logits = self._compute(base.ids).logits
        options = _options(logits)
        best: tuple[float, list[int]] = -1.0, []
        for ids in _one_token_changed(base.ids, others, len(logits)):
            answers = (metrics.softmax(x[options]) for x in (logits, self._compute(ids).logits))
            best = max(best, (metrics.max_abs_difference(*answers), ids))
            if best[0] > _CLEAR_MOVE:
                break
        return best


def _options(logits: np.ndarray) -> np.ndarray:
    return np.argsort(-logits, kind="stable")[:OPTIONS]


def _one_token_changed(
    ids: list[int], others: list[_Record], vocabulary: int
) -> Iterator[list[int]]:
    # The last token comes last: a change before it reaches the answer only through attention.
    for back, other in zip((2, 3, 2, 1, 1, 1), cycle(others[::-1]), strict=False):
        place, token = max(len(ids) - back, 0), other.ids[len(other.ids) // 2]
        token = (token + 1) % vocabulary if token == ids[place] else token
        yield [*ids[:place], token, *ids[place + 1 :]]


def _edge_records(tokenized: list[_Record], length: int) -> list[_Record]:
    """Records of 1, L-1, L and more than L tokens, cut from the others laid end to end."""
    stream = [token for record in tokenized for token in record.ids]
    sizes = sorted({1, max(length - 1, 1), length, length + 1})
    return [
        _Record(f"edge_{size}", "edge", list(islice(cycle(stream), 7 * n, 7 * n + size)))
        for n, size in enumerate(sizes)
    ]
