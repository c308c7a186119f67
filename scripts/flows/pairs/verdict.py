"""The verdict on two graphs together. Each has passed its own check, so what fails is a cost."""

from dataclasses import asdict

from edgeproof.compare import budget
from edgeproof.compare.limits import Limits
from edgeproof.steps.findings import Finding
from edgeproof.steps.step import Step


def conclude(step: Step, limits: Limits, told: str, score: budget.Scores | None) -> None:
    step.fields["gates"] = asdict(limits)
    if score:
        step.fields["scores"], told = score, f"{told}; {budget.told(score)}"
    failed = [check.name for check in step.checks if not check.passed]
    if not failed:
        step.finding, step.conclusion = Finding.SAME, f"Together, the graphs hold: {told}"
    elif score and failed == [budget.DROP_BOUND]:
        step.finding = Finding.TOO_FEW_SAMPLES
        step.conclusion = f"{budget.too_few_in_words(score)}; {told}"
    elif limits.precision == "fp32":
        step.finding, step.conclusion = Finding.BUG, f"A bug: {told}"
    else:
        way = "" if limits.max_drop else "; say what may be lost, with MAX_DROP="
        step.finding, step.conclusion = Finding.TOO_COARSE, f"Too coarse as a whole: {told}{way}"
