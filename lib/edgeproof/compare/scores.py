"""Score a graph's outputs over all cases: on the user's labels, or against PyTorch's answers."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from edgeproof.compare import budget
from edgeproof.compare.cases import is_unlabelled
from edgeproof.compare.groups import joined_arrays, members_of
from edgeproof.compare.judge import Judge
from edgeproof.compare.kinds.registry import KINDS
from edgeproof.compare.samples import CountedRows
from edgeproof.compare.scorer import Scorer
from edgeproof.errors import StepError
from edgeproof.steps.gates import Check
from edgeproof.storage.arrays import Arrays


def refuse_unmeasurable_budget(judge: Judge, is_a_search: bool = False) -> None:
    """Before any graph runs."""
    limits = judge.limits
    if not limits.max_drop or limits.one_of_a_pair:
        return
    if not _scorers(judge, with_labels=True):
        raise StepError(
            "no output has a score of its own, so no drop can be measured. Leave MAX_DROP= out. "
            "For one graph of an encoder-decoder, `make qualify` holds both together to a budget."
        )
    budget.refuse_too_few(judge.sample_count, limits, is_a_search)


def measure(judge: Judge, outputs_of: Callable[[str], Arrays]) -> budget.Scores | None:
    """The score that decides: one that misses the budget, else that on the labels, else the one
    that drops most. With no budget, only labels are scored."""
    all_scorers = _scorers(judge, with_labels=True)
    if not all_scorers:
        return None
    counted = {case: rows for case, rows in judge.counted_rows.items() if rows}
    for case in judge.in_groups(counted):
        _add_cases(judge, all_scorers, case, joined_arrays(case, outputs_of) or {}, counted)
    with np.errstate(all="ignore"):
        results = list(filter(None, (scorer.scores(judge.limits) for scorer in all_scorers)))
    for scores in results:
        scores["held_out"] = judge.reference.searched is not None

    def urgency(scores: budget.Scores) -> tuple[Any, ...]:
        gates = budget.checks(scores, judge.limits) if judge.limits.max_drop else []
        failed = [check.name for check in gates if not check.passed]
        drop = np.nan_to_num(scores["drop"], nan=np.inf)
        return budget.DROP in failed, scores.get("samples_needed", 0), scores["labelled"], drop

    return max(results, key=urgency, default=None)


def drop_in_one_case(judge: Judge, case: str, outputs: Arrays) -> Iterator[Check]:
    """For a control: the measured drop against PyTorch's answers, beside the budget."""
    all_scorers = _scorers(judge, with_labels=False)
    _add_cases(judge, all_scorers, case, outputs, {})
    for scorer in all_scorers:
        theirs, ours = scorer.notes()
        if len(theirs):
            drop = budget.measured_drop(scorer.metric, theirs, ours)
            yield Check(budget.DROP, drop, "<=", judge.limits.max_drop)


def _scorers(judge: Judge, with_labels: bool) -> list[Scorer]:
    """A budget lifts the gates of every output, so under one each of them is scored."""
    labelled = _labelled_scorer(judge) if with_labels else None
    scorers = [labelled] if labelled else []
    if judge.limits.max_drop:
        for output in judge.outputs.values():
            if not (labelled and labelled.output is output):
                scorers += KINDS[output.meaning.kind].scorers_against_pytorch(output)
    return scorers


def _labelled_scorer(judge: Judge) -> Scorer | None:
    """Of the first output that can be scored on the reference's labels."""
    kind_of_label = str(judge.reference.about_labels.get("kind"))
    for output in judge.outputs.values():
        if scorer := KINDS[output.meaning.kind].scorer_with_labels(output, kind_of_label):
            return scorer
    return None


def _add_cases(
    judge: Judge, all_scorers: Sequence[Scorer], group: str, got: Arrays, counted: CountedRows
) -> None:
    """Of one case, or of a group. All rows count of a case that is not among the `counted`."""
    expected, got, cases = judge.expected(group), judge.as_compared(group, got), members_of(group)
    for scorer in all_scorers:
        output = scorer.output
        if not expected[output.name].size:
            continue
        kind = KINDS[output.meaning.kind]
        theirs, ours = kind.answers(output, group, expected), kind.answers(output, group, got)
        length = len(theirs) // len(cases)
        for place, case in enumerate(cases):
            own = slice(place * length, (place + 1) * length)
            _add_answers(judge, scorer, case, theirs[own], ours[own], counted.get(case))


def _add_answers(
    judge: Judge,
    scorer: Scorer,
    case: str,
    theirs: Sequence[Any],
    ours: Sequence[Any],
    rows: list[int] | None,
) -> None:
    if scorer.labelled:
        labels = judge.reference.labels(case)
        for row in rows or ():
            if not is_unlabelled(labels[row]):
                scorer.add(labels[row], theirs[row], ours[row])
    elif rows is None or len(theirs) == judge.batch_size(case):
        for row in range(len(theirs)) if rows is None else rows:
            scorer.add(None, theirs[row], ours[row])
    else:
        scorer.add_as_one_sample(theirs, ours)
