"""Is the cache right? Decoding with the graph's own cache must equal the same graph's prefill.

Weight rounding cancels here, so the limits are those of float rounding, at every precision. In a
batch, each row must go on as it does alone.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import numpy as np

from edgeproof.backends.decoding import Call, batch_feed, feed_of
from edgeproof.backends.tokens import kl_divergence
from edgeproof.compare import metrics
from edgeproof.compare.limits import LEAST_CACHE_RANGE, MOST_CACHE_CLIPPED, OWN_PREFILL
from edgeproof.errors import GateFailure, Incomplete
from edgeproof.graphs.kv_cache import INTEGER_TYPES, Decoder, Layout
from edgeproof.running.loop import CheckLoop
from edgeproof.running.runner import RunRefused
from edgeproof.running.workers import Run
from edgeproof.steps.gates import Check, Control, worst_of
from edgeproof.storage.arrays import Arrays
from edgeproof.storage.keys import content_key
from edgeproof.storage.store import CaseKey

_BANDS = 1024
_CHUNK = 32  # for a graph that takes any number of tokens
_STEPS = 4  # after each prompt


class Text(Protocol):
    """What the scenarios feed to a decoder."""

    windows: list[tuple[int, int]]  # the positions that are decoded one at a time
    vocabulary: int

    @property
    def long_text(self) -> np.ndarray: ...

    def completed(self, feed: Arrays) -> Arrays:
        """With what the graph takes beside the tokens."""


def _run_of(name: str, feed: Arrays, text: Text, control: bool = False) -> Run:
    feed = text.completed({**feed, "vocabulary": np.array(text.vocabulary, np.int32)})
    return Run([CaseKey(name, content_key(feed=feed), control)], feed.copy)


@dataclass(frozen=True)
class Scenario:
    """Calls that leave the start of the long text in the cache, unless it is a control."""

    name: str
    calls: Sequence[Call]
    control: bool = False
    positions: Sequence[int] | None = None  # in the text, of the scored tokens, if not their slots

    @property
    def scored(self) -> list[int]:
        slots = (
            call.slot + n for call in self.calls if call.decode for n in range(len(call.tokens))
        )
        return list(slots if self.positions is None else self.positions)

    def run(self, text: Text, asked: str = "sketch") -> Run:
        return _run_of(self.name, feed_of(self.calls, _BANDS, **{asked: 1}), text, self.control)


def scenarios(
    text: np.ndarray, windows: Sequence[tuple[int, int]], layout: Layout
) -> Iterator[Scenario]:
    sizes = sorted(layout.prefills.values())
    chunk = min(sizes[0] if sizes else _CHUNK, (len(text) - 2 * _STEPS - 6) // 2)

    def turn(start: int, end: int, size: int = 0, steps: int = _STEPS) -> list[Call]:
        decoded = Call(text[end : end + steps], end, decode=True, scored=True)
        return [Call(text[start:end], start, chunk=size), decoded]

    yield Scenario("a prompt alone", [Call(text[:3], 0)])
    yield Scenario("a whole chunk", turn(0, chunk))
    yield Scenario("decoding across a chunk's end", turn(0, max(chunk - 2, 1)))
    second = turn(chunk + 1 + _STEPS, 2 * chunk + 6 + _STEPS, chunk)
    yield Scenario("a second turn", [*turn(0, chunk + 1, chunk), *second])
    old = Call(text[::-1][: None if layout.slots else 2 * chunk], 0)
    yield Scenario("a new prompt after an old one", [old, *turn(0, 5)])
    for size in sizes if len(sizes) > 1 else ():
        yield Scenario(f"chunks of {size}", turn(0, len(text) - _STEPS, size))
    starts = [0, *(end for _, end in windows)]
    parts = (turn(done, a, 256, b - a) for done, (a, b) in zip(starts, windows, strict=False))
    yield Scenario("step by step", [call for part in parts for call in part])

    prompt, steps = turn(0, end := min(12, len(text) // 2 - _STEPS))
    moved = range(end, end + _STEPS)
    wrong = {
        "position off by one": [prompt, replace(steps, slot=end + 1)],
        "stale cache": [
            Call(old.tokens[:end], 0),
            replace(prompt, slot=end),
            replace(steps, slot=2 * end),
        ],
        "dropped token": [Call(np.delete(text[:end], end // 2), 0), replace(steps, slot=end - 1)],
    }
    yield from (Scenario(name, calls, True, moved) for name, calls in wrong.items())


@dataclass
class CacheFindings:
    checks: list[Check] = field(default_factory=list)
    controls: list[Control] = field(default_factory=list)
    scenarios: list[dict[str, Any]] = field(default_factory=list)
    first_difference: dict[str, Any] | None = None
    sessions: list[dict[str, Any]] = field(default_factory=list)

    @property
    def passed(self) -> bool:
        return all(check.passed for check in self.checks)

    @property
    def fault(self) -> str:
        failed = next(check for check in self.checks if not check.passed)
        if failed.name == "batch_kl":
            return f"A bug in batches: a row does not go on as it does alone ({failed.detail})"
        where = f"in the logits ({failed.detail})"
        if first := self.first_difference:
            place = "first in layer {layer}, tensor {tensor}, at slot {slot} ({scenario})"
            where = place.format(**first)
        return f"A bug in the cache: decoding differs from the graph's own prefill, {where}"


def check_cache(loop: CheckLoop, decoder: Decoder, reference: Text) -> CacheFindings:
    text, layout = reference.long_text, decoder.layout
    planned = list(scenarios(text, reference.windows, layout))
    scored = np.zeros(len(text), bool)
    scored[[position for scenario in planned for position in scenario.scored]] = True
    whole = Scenario("one prefill", [Call(text, 0, scored=scored)])
    runs = {scenario.name: scenario.run(reference) for scenario in (*planned, whole)}
    batches = _batch_runs(reference, layout)
    # A graph that cannot take one short prompt is bad input. Any later refusal is its fault.
    first = replace(planned[0], name="a first call", calls=[Call(text[:3], 0, scored=True)])
    _run(loop, [first.run(reference)])
    try:
        _run(loop, [*runs.values(), *batches])
    except RunRefused as refusal:
        raise GateFailure(f"the graph takes a short prompt, but not the {refusal}") from None

    baseline = _Baseline(loop.store.read(runs[whole.name].keys[0]) or {}, scored, decoder)
    found = CacheFindings()
    for scenario in planned:
        outputs = loop.store.read(runs[scenario.name].keys[0]) or {}
        checks = baseline.logit_checks(scenario, outputs)
        check, difference = baseline.cache_check(scenario, outputs["cache"])
        if scenario.control:
            found.controls.append(Control.judged(scenario.name, [*checks, check]))
            continue
        found.checks = worst_of([*found.checks, *checks, check])
        found.first_difference = found.first_difference or difference
        measured = {c.name: c.observed for c in (*checks, check)}
        found.scenarios.append({"id": scenario.name, "decoded": len(scenario.scored), **measured})
    if batches and found.passed:
        *alone, together = ((loop.store.read(run.keys[0]) or {})["log_probs"] for run in batches)
        found.checks.append(check := baseline.batch_check(np.concatenate(alone), together, layout))
        measured = {check.name: check.observed}
        found.scenarios.append({"id": batches[-1].keys[0].id, "decoded": len(together), **measured})
    entries = (loop.store.entry(run.keys[0]) or {} for run in runs.values())
    found.sessions = [
        loop.store.session(n) for n in sorted({entry["session"] for entry in entries})
    ]
    return found


def _batch_runs(reference: Text, layout: Layout) -> list[Run]:
    """Three rows, each alone, and then together."""
    if not layout.padding:
        return []
    text = reference.long_text
    longest = min(len(text) - _STEPS - 2, 40)
    lengths = [longest] * 3 if layout.padding == "none" else [longest // 3, longest, longest - 1]
    rows = [text[start : start + length + _STEPS] for start, length in enumerate(lengths)]
    runs = []
    for number, row in enumerate(rows):
        calls = [Call(row[:-_STEPS], 0), Call(row[-_STEPS:], len(row) - _STEPS, True, True)]
        runs.append(_run_of(f"row {number} alone", feed_of(calls, _BANDS), reference))
    name = "a batch" if layout.padding == "none" else f"a batch padded on the {layout.padding}"
    return [*runs, _run_of(name, batch_feed(rows, _STEPS, layout.padding, _BANDS), reference)]


def check_levels(loop: CheckLoop, decoder: Decoder, reference: Text) -> list[Check]:
    """A quantized cache, as it ships: its scales may neither waste its range nor clip it."""
    if set(decoder.cache_types).isdisjoint(INTEGER_TYPES):
        return []
    run = Scenario("the cache's levels", [Call(reference.long_text, 0)]).run(reference, "levels")
    _run(loop, [run])
    used, clipped = (loop.store.read(run.keys[0]) or {})["levels"].T
    names = [tensor.output for tensor in decoder.layout.cache]
    return [
        Check("cache_range_used", used.min(), ">=", LEAST_CACHE_RANGE, names[used.argmin()]),
        Check("cache_clipped", clipped.max(), "<=", MOST_CACHE_CLIPPED, names[clipped.argmax()]),
    ]


def _run(loop: CheckLoop, runs: list[Run]) -> None:
    loop.run([run for run in runs if loop.missing(run.keys)], "cache" if len(runs) > 1 else "")
    if any(loop.missing(run.keys) for run in runs):
        raise Incomplete("the cache is still being checked. Run it again to go on.")


class _Baseline:
    """The whole text in one prefill."""

    def __init__(self, outputs: Arrays, scored: np.ndarray, decoder: Decoder) -> None:
        self._log_probs, self._cache = outputs["log_probs"], outputs["cache"].astype(np.float64)
        self._row, self._tensors = np.cumsum(scored) - 1, decoder.layout.cache
        halves = "float16" in (
            *decoder.cache_types,
            decoder.graph.outputs[decoder.layout.logits].dtype,
        )
        self._most_kl, self._least_db = OWN_PREFILL["fp16" if halves else "fp32"]

    def logit_checks(self, scenario: Scenario, outputs: Arrays) -> list[Check]:
        if not (positions := scenario.scored):
            return []
        divergence = kl_divergence(self._log_probs[self._row[positions]], outputs["log_probs"])
        where = f"{scenario.name}, position {positions[int(divergence.argmax())]}"
        return [Check("own_prefill_kl", float(divergence.max()), "<=", self._most_kl, where)]

    def batch_check(self, alone: np.ndarray, together: np.ndarray, layout: Layout) -> Check:
        divergence = kl_divergence(alone, together)
        padded = "" if layout.padding == "none" else f", padded on the {layout.padding}"
        where = f"row {int(divergence.argmax()) // _STEPS} of three{padded}"
        return Check("batch_kl", float(divergence.max()), "<=", self._most_kl, where)

    def cache_check(
        self, scenario: Scenario, cache: np.ndarray
    ) -> tuple[Check, dict[str, Any] | None]:
        """With the first tensor that differs: in the earliest slot, the lowest layer's."""
        right = self._cache[:, : cache.shape[1]]
        held = (right[..., -1] * cache[..., -1]) == 1
        with np.errstate(all="ignore"):
            power = np.square(right[..., :-1]).sum(2)
            size = np.maximum(
                power,
                (power * held).sum(1, keepdims=True) / np.maximum(held.sum(1, keepdims=True), 1),
            )
            error = np.where(held, np.square(cache - right)[..., :-1].sum(2), 0)
            snr = np.where(np.isnan(error), -np.inf, metrics.decibels(size, error))
        if not (wrong := np.argwhere(~(snr >= self._least_db).T)).size:
            return Check(
                "cache_snr_db", float(snr.min()), ">=", self._least_db, scenario.name
            ), None
        slot, tensor = int(wrong[0, 0]), self._tensors[wrong[0, 1]]
        first = {
            "scenario": scenario.name,
            "slot": slot,
            "layer": tensor.layer,
            "tensor": tensor.output,
        }
        where = f"{scenario.name}: first in layer {tensor.layer}, {tensor.output}, slot {slot}"
        return Check("cache_snr_db", float(snr.min()), ">=", self._least_db, where), first
