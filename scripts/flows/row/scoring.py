"""Judge hidden states: against PyTorch's, through the head, and by the perturbed records."""

from collections.abc import Callable
from typing import Any

import numpy as np

from edgeproof.compare import metrics
from edgeproof.compare.judge import Judge
from edgeproof.compare.limits import Limits
from edgeproof.running.examination import Examination
from edgeproof.steps.gates import Check, Control
from edgeproof.steps.report import CaseCount
from edgeproof.steps.step import Step
from edgeproof.storage.arrays import read_npy
from flows.row import gates
from flows.row.model_io import ModelIO
from flows.row.records import Record, Records, RedArm

HiddenOf = Callable[[Record], np.ndarray | None]


def score_records(
    step: Step,
    records: Records,
    io: ModelIO,
    judge: Judge,
    found: Examination,
    hidden_of: HiddenOf,
) -> dict[str, dict[str, Any]]:
    """Add the answers' gates and controls to `found`. Returns each record's measures."""
    answers: list[tuple[Record, list[gates.Answer]]] = []
    results: dict[str, dict[str, Any]] = {}
    by_position = np.full(max(len(record.ids) for record in records.fitting), np.inf)
    for record in records.fitting:
        if (got := hidden_of(record)) is None:
            continue
        expected = record.hidden()
        comparison = found.cases[record.id]
        result = results[record.id] = {
            "id": record.id,
            "arm": record.arm,
            "source": record.source,
            "tokens": len(record.ids),
            "nonfinite_real": int((~np.isfinite(got)).sum()),
            "hidden_max_abs_vs_reference": None,
            "passed": comparison.passed,
            **{key: comparison.outputs["hidden"].get(key) for key in ("excess", "noise_snr_db")},
        }
        if expected.shape != got.shape:
            continue
        snr = metrics.row_snr_db(expected, got)
        by_position[: len(snr)] = np.minimum(by_position[: len(snr)], snr)
        result.update(
            hidden_max_abs_vs_reference=metrics.max_abs_difference(expected, got),
            snr_db=metrics.snr_db(expected, got),
            worst_token_snr_db=float(snr.min()),
            worst_token=int(snr.argmin()),
            **_against_torch_check(record, got),
        )
        if scored := [gates.Answer.score(io, q, got) for q in record.questions if q.token_ids]:
            result["probability_difference"] = max(answer.max_difference for answer in scored)
            answers.append((record, scored))

    step.count = CaseCount(len(records.fitting), len(results), records.skipped)
    step.fields["gates"] = gates.describe(judge, found.whole.checks)
    answered = _answer_checks(step, answers, judge.limits)
    found.whole.checks = gates.in_tokens(found.whole.checks)
    found.whole.checks += [] if found.unfinished else answered
    found.whole.unexplained = gates.in_tokens(found.whole.unexplained)
    if judge.limits.precision == "fp32":  # the states agree, so the head is another one
        found.whole.unexplained += [check for check in answered if not check.passed]
    arms = []
    for arm in records.red_arms:
        if (got := hidden_of(arm.red)) is not None:
            arms.append(_red_arm(arm, got, io, judge))
    found.controls[:0] = arms
    step.fields.update(
        head_scored=bool(answers),
        snr_db_by_position=np.maximum(by_position, -100.0).round(1),
    )
    if not answers:
        step.notes.append("The head was not scored: the reference's answers are not its own.")
    return results


def _against_torch_check(record: Record, got: np.ndarray) -> dict[str, float]:
    path = record.torch_check_path
    if not path.is_file() or (wrapper := read_npy(path)).shape != got.shape:
        return {}
    return {"hidden_max_abs_vs_torch_check": metrics.max_abs_difference(wrapper, got)}


def _answer_checks(
    step: Step, answers: list[tuple[Record, list[gates.Answer]]], limits: Limits
) -> list[Check]:
    if not answers:
        return []
    each = [(record.id, answer) for record, scored in answers for answer in scored]
    worst_id, worst = max(each, key=lambda pair: pair[1].max_difference)
    mean = np.mean([np.mean([a.mean_difference for a in scored]) for _, scored in answers])
    flipped = [name for name, a in each if a.changed and a.margin > limits.tie_margin]
    near_ties = [answer for _, answer in each if answer.margin <= limits.tie_margin]
    step.fields["near_ties"] = {
        "count": len(near_ties),
        "changed": sum(a.changed for a in near_ties),
    }
    largest, limit = worst.max_difference, limits.max_probability_difference
    return [
        Check("probability_difference", largest, "<=", limit, f"record {worst_id}"),
        Check(
            "mean_probability_difference", float(mean), "<=", limits.max_mean_probability_difference
        ),
        Check("argmax_disagreements", len(flipped), "==", 0, ", ".join(flipped[:5])),
    ]


def _red_arm(arm: RedArm, got: np.ndarray, io: ModelIO, judge: Judge) -> Control:
    """The changed record's result, offered as the base record's, must be rejected."""
    name, offered = f"red arm {arm.red.id}", arm.base.hidden()
    if got.shape[1:] == offered.shape[1:]:  # as far as both go: no length may give it away
        offered[: len(got)] = got[: len(offered)]
    control = Control.judged(
        name, gates.in_tokens(judge.compare(arm.base.id, {"hidden": offered}).checks)
    )
    asked = [q for q in arm.base.questions if q.id == arm.question_id and q.token_ids]
    if not control.rejected or not asked or got.shape[1:] != (io.width,):
        return control
    moved = gates.Answer.score(io, asked[0], got).max_difference
    detail = f"it moves a probability by {moved:.3g}, and must by over {gates.RED_ARM_MOVES}"
    return Control(name, moved > gates.RED_ARM_MOVES, detail)
