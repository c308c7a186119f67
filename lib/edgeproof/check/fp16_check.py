"""Judge an fp16 graph again as fp16 hardware would run it, and name the node that overflows."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from edgeproof.backends.registry import backend_of
from edgeproof.compare.comparison import OF_THE_NOISE, Comparison
from edgeproof.compare.judge import Judge
from edgeproof.compare.limits import IF_TOO_COARSE
from edgeproof.errors import Incomplete, StepError
from edgeproof.graphs.copies import RANGES, Fp16Copy
from edgeproof.graphs.precision import HALF_MAX
from edgeproof.running.examination import Examination
from edgeproof.running.loop import CheckLoop
from edgeproof.running.workload import Workload
from edgeproof.steps.findings import Conclusion, Finding
from edgeproof.steps.gates import Check, Control
from edgeproof.steps.step import Step
from edgeproof.storage.arrays import Arrays

LEFT_OPEN = "A CPU computes most of fp16 in fp32: overflow on fp16 hardware is still open."
_SHOWN_NODES = 10
_SKIP = "FP16_ON_CPU=1 skips this, for a graph that ships to a CPU"


@dataclass(frozen=True)
class Ranges:
    """Of each tensor, in running order: its node, and for each case its largest magnitude."""

    nodes: list[str]
    peaks: dict[str, np.ndarray]  # a mask's negative side left out
    mask_peaks: dict[str, np.ndarray]
    certain: np.ndarray  # whether it is known to be an activation of the measured type
    planted_overflow_shows: bool

    @property
    def highest(self) -> np.ndarray:
        return np.max(list(self.peaks.values()), 0)

    def first_overflow(self, case: str, in_masks: bool = False) -> str | None:
        infinite = np.flatnonzero(np.isinf((self.mask_peaks if in_masks else self.peaks)[case]))
        return self.nodes[infinite[0]] if infinite.size else None

    def least_headroom(self) -> list[dict[str, Any]]:
        """Up to the first overflow, behind which no value means anything."""
        peaks = self.highest
        valid = self.certain & (np.cumsum(np.isinf(peaks)) == 0) & (peaks > 0)
        order = [n for n in np.argsort(-peaks, kind="stable") if valid[n]][:_SHOWN_NODES]
        return [
            {"node": self.nodes[n], "peak": peaks[n], "headroom": HALF_MAX / peaks[n]}
            for n in order
        ]


def measure_ranges(loop: CheckLoop, work: Workload, copy: Fp16Copy) -> Ranges:
    def missing() -> list[str]:
        return [case for case, key in work.keys.items() if loop.missing([key], copy)]

    loop.run(work.runs(missing()), "ranges in fp16", nudge=copy)
    if missing():
        raise Incomplete("the run with fp16's own rounding is not done.")
    store, peaks, lows, shows = loop.store_of(copy), {}, {}, True
    for case, key in work.keys.items():
        entry = store.entry(key) or {}
        if RANGES not in (outputs := store.outputs(key, entry)):
            raise StepError(f"the runtime refuses case {case!r}.")
        _, *tensors = store.session(entry["session"])["ranges"]
        ends = np.nan_to_num(outputs[RANGES], posinf=np.inf, neginf=-np.inf).reshape(-1, 2)
        shows &= bool(np.isinf(ends[0, 0]))
        high, lows[case] = ends[1:, 0], -ends[1:, 1]
        masks = np.array([tensor["mask"] for tensor in tensors], bool)
        peaks[case] = np.maximum(high, np.where(masks, 0, lows[case]))
    certain = np.array([tensor["typed"] for tensor in tensors], bool)
    return Ranges([tensor["node"] for tensor in tensors], peaks, lows, certain, shows)


def check_in_fp16(
    step: Step, loop: CheckLoop, judge: Judge, work: Workload, examined: Examination, skip: bool
) -> Conclusion | None:
    """For a graph that ran on the CPU. Its gates join `examined`. Returns why it fails, if so."""
    graph, copy = loop.graph, backend_of(loop.graph).fp16_copy(loop.graph, step.root)
    if not copy:
        if "fp16" in (judge.limits.precision, graph.precision):
            step.notes.append(LEFT_OPEN)
        return None
    step.fields["fp16"] = {"rounded": False}
    if skip or copy.obstacle:
        step.notes.append(LEFT_OPEN if skip else f"{LEFT_OPEN} {copy.obstacle}")
        return None
    if examined.unfinished or not examined.whole.passed:
        return None
    try:
        ranges = measure_ranges(loop, work, copy)
    except Incomplete as stop:
        examined.unfinished = str(stop)
        return None
    except StepError as error:
        raise StepError(f"the copy that rounds to fp16 did not run: {error} {_SKIP}.") from error
    whole, culprit = judge_rounded(loop, judge, work, copy, ranges)
    examined.whole.checks += [replace(check, name=f"fp16_{check.name}") for check in whole.checks]
    planted = Check("planted_overflow", ranges.planted_overflow_shows, "==", False)
    examined.controls.append(Control.judged("overflow planted in the fp16 copy", [planted]))
    tightest = ranges.least_headroom()
    step.fields["fp16"] = {
        "rounded": True,
        "first_overflow": culprit,
        "least_headroom": tightest,
        "snr_db": {name: measures["snr_db"] for name, measures in whole.outputs.items()},
    }
    if whole.passed and culprit:
        step.notes.append(f"In fp16 {culprit} overflows, though the outputs hold on these inputs.")
    if tightest and not culprit:
        named = ", ".join(f"{n['node']} {n['headroom']:.3g}x" for n in tightest[:3])
        step.notes.append(f"The least headroom in fp16: {named}.")
    return None if whole.passed else _failure(culprit)


def judge_rounded(
    loop: CheckLoop, judge: Judge, work: Workload, copy: Fp16Copy, ranges: Ranges
) -> tuple[Comparison, str | None]:
    """All cases together, and the first node to overflow, in a case that fails if one does.

    What the rounding moves must be plausible for fp16, and must not matter to the task. An overflow
    is no rounding, so a case that has one is held to the fixed limits.
    """

    def rounded(case: str) -> Arrays:
        return loop.store_of(copy).read(work.keys[case]) or {}

    fixed, measured = judge.for_graph(judge.tensors), judge.for_graph(judge.tensors)
    measured.learn_noise([], lambda case: (loop.store.read(work.keys[case]) or {}, [rounded(case)]))
    pool, culprits = measured.pool(), []
    for case in work.cases:
        node = ranges.first_overflow(case)
        comparison = (fixed if node else measured).compare(case, rounded(case))
        if not (node or judge.limits.fixed_by_user):  # the rounding is its own measure of noise
            comparison.checks = [c for c in comparison.checks if not c.name.endswith(OF_THE_NOISE)]
        if not node and any(m.get("nonfinite") for m in comparison.outputs.values()):
            node = ranges.first_overflow(case, in_masks=True)  # a row that is all masked gives NaN
        culprits += [(comparison.passed, ranges.nodes.index(node), node)] if node else []
        pool.add(comparison)
    whole = pool.result()
    whole.checks = [check for check in whole.checks if not check.name.endswith("excess")]
    return whole, min(culprits)[-1] if culprits else None


def _failure(culprit: str | None) -> Conclusion:
    if culprit:
        return Conclusion(
            Finding.OVERFLOW,
            f"Right on a CPU, wrong on fp16 hardware: {culprit} is the first node to overflow; "
            f"keep it and its readers in fp32, as `make qualify` does. {_SKIP}",
        )
    return Conclusion(
        Finding.TOO_COARSE,
        "Sound, but too coarse once each tensor is rounded to fp16; "
        f"{IF_TOO_COARSE['fp16']}. {_SKIP}",
    )
