"""Read a ref/ folder: the records, and the perturbed ones that its files call red arms."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from edgeproof.compare.noise import Rounding
from edgeproof.compare.reference import stored_rounding
from edgeproof.errors import StepError
from edgeproof.steps.step import Step
from edgeproof.storage import strict_json
from edgeproof.storage.arrays import ArrayFile
from edgeproof.storage.store import file_stem, refuse_repeated_ids
from edgeproof.storage.strict_json import field

RECORDS = "records_ref.json"
RED_RECORDS = "records_ref_red.json"
FLOAT64_RUNS = "cache/float64"
_AGAIN = "Record it again with record_rows.py."


@dataclass(frozen=True)
class Folder:
    """Where a reference's files lie. ROOT/ref keeps two of them outside, and any other inside."""

    path: Path
    red_arms: Path
    torch_check: Path

    @classmethod
    def of(cls, root: Path, path: Path | None = None) -> "Folder":
        if path is None or path.resolve() == (root / "ref").resolve():
            return cls(root / "ref", root / "fixtures/red_arms.json", root / "cache/r1/torch")
        return cls(path, path / "red_arms.json", path / "torch")

    @property
    def listing(self) -> Path:
        return self.path / RECORDS

    @property
    def arrays(self) -> Path:
        return self.path / "npz"


@dataclass(frozen=True)
class Question:
    id: str
    token_ids: list[int] | None  # None where a head that we lack gave the answer
    probabilities: np.ndarray


@dataclass(frozen=True)
class Record:
    id: str
    arm: str
    source: str
    ids: list[int]
    questions: list[Question]
    red: bool
    folder: Folder
    text: str = ""  # the start of the user's own

    @property
    def name(self) -> str:
        return f"{self.id}__{self.arm}"

    @property
    def path(self) -> Path:
        return self.folder.arrays / f"{file_stem(self.name)}.npz"

    @property
    def torch_check_path(self) -> Path:
        return self.folder.torch_check / f"{file_stem(self.name)}.npy"

    def hidden(self) -> np.ndarray:
        with ArrayFile(self.path, _AGAIN) as arrays:
            hidden = arrays["last_hidden"]
            if "input_ids" in arrays.names and arrays["input_ids"].ravel().tolist() != self.ids:
                raise StepError(f"{self.path} is of other tokens than record {self.id!r}. {_AGAIN}")
        if hidden.dtype.kind != "f" or not np.isfinite(hidden).all():
            raise StepError(f"{self.path}: the reference itself is not finite floats. {_AGAIN}")
        return hidden

    def rounding(self) -> Rounding | None:
        """How far the hidden states lie from PyTorch's in float64, which only some records have."""
        with ArrayFile(self.path, _AGAIN) as arrays:
            return stored_rounding(arrays.facts("last_hidden"))

    def layers(self) -> np.ndarray | None:
        """The embeddings and each layer's output, which only some records have."""
        with ArrayFile(self.path, _AGAIN) as arrays:
            return arrays["hidden_states"] if "hidden_states" in arrays.names else None


@dataclass(frozen=True)
class RedArm:
    red: Record
    base: Record
    question_id: str | None


@dataclass(frozen=True)
class Records:
    fitting: list[Record]  # perturbed records included
    too_long: list[Record]
    red_arms: list[RedArm]  # those whose perturbed record fits
    model: str | None  # as given to record_rows.py, if it made this folder
    weights_key: str | None  # of that model's files
    folder: Folder

    @property
    def skipped(self) -> list[str]:
        return [f"{record.id}/{record.arm} {len(record.ids)}" for record in self.too_long]


def read_records(step: Step, length: int, folder: Folder) -> Records:
    """Refuses a folder with any fault, before a record is run."""
    path, red_path = folder.listing, folder.path / RED_RECORDS
    document = _document(step, path)
    listed = _entries(document, path, folder, red=False)
    if red_path.exists() or folder.red_arms.exists():
        listed += _entries(_document(step, red_path), red_path, folder, red=True)
    refuse_repeated_ids((record.id for record in listed), path)
    known = {record.path.name for record in listed}
    if unlisted := {file.name for file in folder.arrays.glob("[!.]*__text.npz")} - known:
        raise StepError(
            f"{folder.arrays / min(unlisted)} is not listed in {path}, so it would go "
            "unchecked. List it there, or take it away."
        )
    fitting = [record for record in listed if len(record.ids) <= length]
    if all(record.red for record in fitting):
        raise StepError(
            f"{path} has no text record of at most {length} tokens. Add shorter records."
        )
    arms = [arm for arm in _red_arms(step, folder.red_arms, listed) if len(arm.red.ids) <= length]
    for record in [*fitting, *(arm.base for arm in arms)]:
        step.input(record.path, _AGAIN)
        record.hidden()
    too_long = [record for record in listed if len(record.ids) > length]
    model = recorded_model(step.root, document)
    weights_key = document["edgeproof_model"].get("weights_key") if model else None
    return Records(fitting, too_long, arms, model, weights_key, folder)


def reference_in(root: Path, check: dict[str, Any]) -> Path | None:
    """The folder that a check's report or store names. Format 1 names none, and means ref/."""
    return (root / str(check["reference"])).parent if check.get("reference") else None


def recorded_model(root: Path, document: Any) -> str | None:
    """The --model that a reference of ours was recorded from."""
    model = document.get("edgeproof_model") if isinstance(document, dict) else None
    if not isinstance(model, dict):
        return None
    if model.get("revision"):
        return f"{model.get('name')}@{model['revision']}"
    return str(root / str(model.get("folder")))


def _document(step: Step, path: Path) -> dict[str, Any]:
    step.input(path, "Make it with record_rows.py, or give its folder with --root or --reference.")
    document = strict_json.read(path)
    count = len(field(document, "rows", list, path))
    if document.get("complete", True) is not True or document.get("n_runs", count) != count:
        raise StepError(f"{path} is not complete: it lists {count} records. {_AGAIN}")
    return document


def _entries(document: dict[str, Any], path: Path, folder: Folder, red: bool) -> list[Record]:
    records = []
    for place, entry in enumerate(document["rows"], start=1):
        where = f"{path}, record {place}"
        name, arm = field(entry, "id", str, where), field(entry, "arm", str, where)
        if arm != "text" and not red:
            continue
        ids = _token_ids(entry, "ids", where)
        if entry.get("tokens", len(ids)) != len(ids):
            raise StepError(f"{where} has {len(ids)} ids, but `tokens` differs. {_AGAIN}")
        asked = field(entry, "questions", list, where) if "questions" in entry else []
        questions = [_question(question, where) for question in asked]
        source, text = str(entry.get("source")), str(entry.get("text") or "")
        records.append(Record(name, arm, source, ids, questions, red, folder, text))
    return records


def _token_ids(document: Any, key: str, where: str) -> list[int]:
    ids = field(document, key, list, where)
    if not ids or not all(type(token) is int and token >= 0 for token in ids):
        raise StepError(f"{where}: {key!r} must list at least one token id. {_AGAIN}")
    return ids


def _question(question: Any, where: str) -> Question:
    name = field(question, "question_id", str, where)
    if "option_token_ids" not in question:
        return Question(name, None, np.empty(0))
    tokens = _token_ids(question, "option_token_ids", where)
    stated = field(question, "probs", list, where)
    if len(stated) != len(tokens) or not all(
        type(p) in (int, float) and 0 <= p <= 1 for p in stated
    ):
        raise StepError(f"{where}: {name!r} needs one probability for each option. {_AGAIN}")
    return Question(name, tokens, np.array(stated, np.float64))


def _red_arms(step: Step, path: Path, records: list[Record]) -> list[RedArm]:
    by_id = {record.id: record for record in records}
    if not any(record.red for record in records):
        return []
    step.input(path, "It says which record each perturbed record was changed from.")
    arms = []
    for arm in field(strict_json.read(path), "arms", list, path):
        red, base = (field(arm, key, str, path) for key in ("arm_id", "base_id"))
        if red not in by_id or base not in by_id:
            raise StepError(f"{path} pairs {red!r} with {base!r}, but one is not listed. {_AGAIN}")
        arms.append(RedArm(by_id[red], by_id[base], arm.get("question_id")))
    if unpaired := {r.id for r in records if r.red} - {arm.red.id for arm in arms}:
        raise StepError(f"{path} gives no base for the perturbed record {min(unpaired)!r}. Add it.")
    return arms
