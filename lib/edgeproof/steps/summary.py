"""What a step tells people when it ends: the conclusion, what failed, and the tightest margins."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from edgeproof.steps.step import Step

_TIGHTEST = 3


def opening(step: "Step") -> str:
    """One sentence on the graph, if the step judged one."""
    if not step.conclusion or step.verdict not in ("pass", "fail"):
        return ""
    if step.verdict == "fail" and step.finding == "same":
        return f"No pass, although the outputs that were compared agree: {step.message}."
    sentence = step.conclusion
    if step.finding == "bug" and step.next_on_failure:
        return f"{sentence}; next: {step.next_on_failure}"
    return sentence + (f"; not checked: {', '.join(step.unchecked)}." if step.unchecked else ".")


def lines(step: "Step") -> list[str]:
    if step.verdict not in ("pass", "fail"):
        return []
    failed = [check for check in step.checks if not check.passed]
    held = sorted((check for check in step.checks if check.passed), key=lambda c: -c.closeness)
    tightest = [check for check in held if check.closeness > 0][: 0 if failed else _TIGHTEST]
    told = [f"FAIL  {check}" for check in failed] + [f"ok    {check}" for check in tightest]
    told += [f"FAIL  control accepted: {c.name}" for c in step.controls if not c.rejected]
    rejected = sum(control.rejected for control in step.controls)
    counts = [f"{len(held)} of {len(step.checks)} gates held"] if step.checks else []
    counts += (
        [f"{rejected} of {len(step.controls)} controls were rejected"] if step.controls else []
    )
    told += (
        [f"      {', and '.join(counts)}; the report lists them"] if counts and step.report else []
    )
    if step.rows and step.rows.skipped:
        told.append(f"skipped, not checked: {', '.join(step.rows.skipped)}")
    told += [f"note: {note}" for note in step.notes]
    if step.verdict == "fail" and step.next_on_failure and step.finding != "bug":
        told.append(f"next: {step.next_on_failure}")
    return [*filter(None, [opening(step)]), *(f"  {line}" for line in told)]
