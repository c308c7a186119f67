"""The verdict on two graphs together. Each has passed its own check, so what fails is a cost."""

from dataclasses import asdict

from edgeproof.compare import scores
from edgeproof.compare.precision import Limits
from edgeproof.steps.step import Step


def conclude(step: Step, limits: Limits, told: str, score: scores.Scores | None) -> None:
    step.fields["gates"] = asdict(limits)
    if score:
        step.fields["scores"], told = score, f"{told}; {scores.told(score)}"
    if all(check.passed for check in step.checks):
        step.finding, step.conclusion = "same", f"Together, the graphs hold: {told}"
    elif limits.precision == "fp32":
        step.finding, step.conclusion = "bug", f"A bug: {told}"
    else:
        way = "" if limits.max_drop else "; say what may be lost, with MAX_DROP="
        step.finding, step.conclusion = "too_coarse", f"Too coarse as a whole: {told}{way}"
