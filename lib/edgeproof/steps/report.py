"""The one function that makes a verdict of evidence, and the one reader of a report's block."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, get_args

from edgeproof.errors import StepError
from edgeproof.steps.gates import Check, Comparison, Control
from edgeproof.storage import strict_json

SCHEMA = 1
EXIT_CODES = {"pass": 0, "fail": 1, "error": 2, "incomplete": 3}
LOCATED = "located"  # how the summary of a search that found a fault starts, in place of "pass"
# Only these compare a graph with its reference. An export that went well is no pass of a model.
JUDGING_STEPS = {
    "check_decode", "check_graph", "check_row", "check_variant", "export_encoder", "merge_parts",
    "check_whole", "probe_placement", "score_row",
}  # fmt: skip
_NOT_IN_JSON = {f"observed {value}": float(value) for value in ("inf", "-inf", "nan")}


@dataclass
class CaseCount:
    expected: int
    done: int
    skipped: list[str] = field(default_factory=list)  # not among the expected, and never checked


def verdict_of(
    checks: Sequence[Check], controls: Sequence[Control], count: CaseCount | None
) -> tuple[str, str]:
    """The verdict and its reason."""
    if failed := [check for check in checks if not check.passed]:
        return "fail", str(failed[0])
    if count and count.done != count.expected:
        return "incomplete", f"{count.done} of {count.expected} cases are done. Run it again."
    if not checks or (count and count.done < 1):
        return "error", "nothing was compared. Give the step at least one case with values."
    if missed := [control for control in controls if not control.rejected]:
        return "fail", f"the control {missed[0].name} was not rejected: {missed[0].detail}"
    return "pass", f"{count.done} cases, every gate held" if count else "every gate held"


@dataclass(frozen=True)
class ListedFile:
    path: str  # relative to the report
    sha256: str
    bytes: int


class Report:
    """Refuses a document whose `edgeproof` block is not whole."""

    def __init__(self, document: Any, source: object) -> None:
        def get(holder: Any, key: str, kind: type) -> Any:
            return strict_json.field(holder, key, kind, source)

        self.block = block = get(document, "edgeproof", dict)
        if get(block, "schema", int) != SCHEMA or get(block, "verdict", str) not in EXIT_CODES:
            raise StepError(f"{source} has an unknown schema or verdict. Run its step again.")
        self.step: str = get(block, "step", str)
        self.checks = [_check(e, get(e, "passed", bool)) for e in get(block, "checks", list)]
        self.controls = [
            Control(get(e, "name", str), get(e, "rejected", bool), str(e.get("detail", "")))
            for e in get(block, "controls", list)
        ]
        self.files = [
            ListedFile(get(e, "path", str), get(e, "sha256", str), get(e, "bytes", int))
            for e in get(block, "inputs", list) + get(block, "outputs", list)
        ]
        self.count = None
        if (count := block.get("rows")) is not None:
            self.count = CaseCount(get(count, "expected", int), get(count, "done", int))

    def judged_again(self) -> tuple[str, str]:
        """A report's word is taken for anything but a pass."""
        said, message = self.block["verdict"], str(self.block.get("message", ""))
        if said != "pass":
            return said, message
        verdict, reason = verdict_of(self.checks, self.controls, self.count)
        if verdict != "pass":
            return verdict, f"the report says pass, but its evidence does not: {reason}"
        if self.step in JUDGING_STEPS and not (self.count and self.files and self.controls):
            return "error", "the report says pass, but it lists no case, no file or no control"
        return said, message


def number(value: Any) -> float | None:
    return float(value) if type(value) in (int, float) and abs(value) < 1e300 else None


def _check(entry: dict[str, Any], passed: bool) -> Check:
    """The check as it was made. One whose figures do not bear out its `passed` holds nothing."""
    name, detail = str(entry.get("name")), str(entry.get("detail", ""))
    observed, comparison, limit = (entry.get(key) for key in ("observed", "comparison", "limit"))
    if observed is None:
        observed = _NOT_IN_JSON.get(str(entry.get("reason")))
    measured = type(observed) is float or number(observed) is not None
    numeric = measured and number(limit) is not None
    if comparison in get_args(Comparison) and (numeric or comparison == "=="):
        check = Check(name, observed, entry["comparison"], limit, detail)
        if passed or not check.passed:
            return check
    return Check(name, None, "==", f"{comparison} {limit}", detail)
