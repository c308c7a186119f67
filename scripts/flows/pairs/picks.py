"""Whether each picture picks, by two graphs, the text that it picks in PyTorch."""

from argparse import Namespace

import numpy as np

from edgeproof.backends.options import RunOptions
from edgeproof.compare import budget, measures, metrics
from edgeproof.compare.class_counts import ClassCounts
from edgeproof.compare.kinds.labels import ACCURACY
from edgeproof.compare.limits import Limits
from edgeproof.compare.reference import Reference
from edgeproof.graphs import Graph
from edgeproof.running.loop import CheckLoop
from edgeproof.running.references import open_reference
from edgeproof.running.workload import Workload
from edgeproof.steps.gates import Check, Control
from edgeproof.steps.report import CaseCount
from edgeproof.steps.step import Step
from flows.pairs.verdict import conclude

PARTS = ("image", "text")


def check_picks(
    step: Step, flags: Namespace, graphs: list[Graph], limits: Limits, options: RunOptions
) -> None:
    paths = flags.reference, flags.second_reference
    pictures, texts = (open_reference(step, p, g) for p, g in zip(paths, graphs, strict=True))
    (seen, seen_here), (read, read_here) = (
        _embeddings(step, graph, reference, options)
        for graph, reference in zip(graphs, (pictures, texts), strict=True)
    )
    scale = float(pictures.about_labels.get("scale", 100))
    right, found = (metrics.softmax(scale * x) for x in (seen @ read.T, seen_here @ read_here.T))
    names = [name for case in pictures.cases for name in pictures.samples(case)]
    labels = [label for case in pictures.cases for label in pictures.labels(case)]

    def scored(picked: np.ndarray, labelled: bool) -> budget.Scores:
        metric = ACCURACY if labelled else measures.AGREEMENT
        truths = labels if labelled else right.argmax(1)
        theirs, ours = (list(map(metric.note, truths, side)) for side in (right.argmax(1), picked))
        score = budget.paired(metric, theirs, ours, limits, labelled)
        if labelled:
            learned = ClassCounts()
            learned.add_labels(np.array(labels), right.argmax(1))
            score["at_chance"] |= learned.is_at_chance(right.shape[1])
        return score

    def gates(picked: np.ndarray, score: budget.Scores) -> list[Check]:
        if limits.max_drop:
            return budget.checks(score, limits)
        # PyTorch may be all but undecided between two texts.
        gaps = right.max(1) - right[np.arange(len(right)), picked]
        changed = np.flatnonzero(gaps > limits.max_probability_difference * right.max(1))
        first = f"first for {names[changed[0]]!r}" if len(changed) else ""
        return [Check("changed_picks", len(changed), "<=", 0, first)]

    budget.refuse_too_few(len(right), limits)
    picks, wrong_picks = found.argmax(1), right.argmin(1)
    score = scored(picks, labelled=bool(labels))
    same = int((right.argmax(1) == picks).sum())
    step.checks += gates(picks, score)
    wrong_gates = gates(wrong_picks, scored(wrong_picks, labelled=False))
    step.controls.append(Control.judged("the least likely texts", wrong_gates))
    step.count = CaseCount(len(right), len(found))
    step.fields.update(picks=len(right), same_picks=same)
    told = f"{same} of {len(right)} pictures pick the text that they pick in PyTorch"
    conclude(step, limits, told, score if labels or limits.max_drop else None)


def _embeddings(
    step: Step, graph: Graph, reference: Reference, options: RunOptions
) -> list[np.ndarray]:
    """PyTorch's and the graph's, a row for each sample. The graph's own check has stored them."""
    work, (name,) = Workload(graph, reference), reference.output_names
    with CheckLoop(step, graph, options) as loop:
        loop.run([run for run in work.runs(work.cases) if loop.missing(run.keys)])
        pairs = [
            np.stack([reference.output(case, name), (loop.store.read(key) or {})[name]])
            for case, key in work.keys.items()
        ]
    real = [
        pair[:, : len(reference.samples(case))]
        for case, pair in zip(work.cases, pairs, strict=True)
    ]
    return list(np.concatenate(real, 1).astype(np.float64))
