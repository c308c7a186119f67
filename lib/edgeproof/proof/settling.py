"""Let the model's outputs decide the settings of a restored graph: which quantizers stand for a
ReLU or a Clip, and what each rounded constant was."""

from collections.abc import Sequence

import numpy as np

from edgeproof.compare.judge import Judge
from edgeproof.errors import StepError
from edgeproof.graphs.settings import Setting, is_a_bound
from edgeproof.running.controls import run_wrong
from edgeproof.running.loop import CheckLoop
from edgeproof.running.workers import Run
from edgeproof.running.workload import Workload
from edgeproof.storage.arrays import Arrays
from edgeproof.storage.keys import content_key
from edgeproof.storage.store import CaseKey

Chosen = dict[str, float]
_BETTER = 0.98  # the share of the error that a change must stay under
_MUCH_BETTER = 0.7  # settings can always take up a little of a fault
_EXACT = 1e-11  # as a share of the signal's power
_PASSES, _FITS = 3, 3
_KEPT_VALUES = 4096  # of each case's errors, for a fit
_MOST_FITTED = 24  # constants


class Settler:
    def __init__(self, loop: CheckLoop, judge: Judge, work: Workload, cases: Sequence[str]) -> None:
        self._loop, self._judge, self._work, self._cases = loop, judge, work, cases
        self._expected = {case: content_key(outputs=judge.expected(case)) for case in cases}

    def settled(self, settings: Sequence[Setting], start: Chosen) -> Chosen:
        """Those that bring the graph much nearer to the model on those cases; or else `start`."""
        chosen = first = {setting.name: setting.start for setting in settings} | start
        for _ in range(_PASSES):
            before = self._error(chosen)
            chosen = self._fitted([s for s in settings if s.interval][:_MOST_FITTED], chosen)
            # Apart, as one clamp that is lifted and another that is set may undo each other.
            for is_set in (True, False):
                alike = [s for s in settings if s.others and is_a_bound(chosen[s.name]) == is_set]
                chosen = self._swept(alike, chosen)
            if not self._error(chosen) < _MUCH_BETTER * before:
                break
        if not self._error(chosen) < _MUCH_BETTER * self._error(first):
            return start
        return {s.name: chosen[s.name] for s in settings if chosen[s.name] != s.start}

    def _swept(self, settings: Sequence[Setting], chosen: Chosen) -> Chosen:
        """Most bounds touch no value, which one run shows for many of them."""
        if self._error(chosen) < _EXACT or not settings:
            return chosen
        if len(settings) == 1:
            return self._with_the_best(settings[0], chosen)
        changed = {s.name: s.others[0] if chosen[s.name] == s.start else s.start for s in settings}
        if self._error(chosen | changed) == self._error(chosen):
            return chosen
        half = len(settings) // 2
        return self._swept(settings[half:], self._swept(settings[:half], chosen))

    def _with_the_best(self, setting: Setting, chosen: Chosen) -> Chosen:
        for value in (setting.start, *setting.others):
            other = chosen | {setting.name: value}
            if self._error(other) < _BETTER * self._error(chosen):
                chosen = other
        return chosen

    def _fitted(self, settings: Sequence[Setting], chosen: Chosen) -> Chosen:
        """By least squares, each within its interval."""
        if not settings:
            return chosen
        names = [setting.name for setting in settings]
        low, high = np.array([setting.interval for setting in settings]).T
        for _ in range(_FITS):
            now, errors = np.array([chosen[name] for name in names]), self._errors(chosen)
            ends = np.asarray(np.where(now - low > high - now, low, high))
            moved = [
                self._errors(chosen | {name: end}) - errors
                for name, end in zip(names, ends.tolist(), strict=True)
            ]
            shares = np.linalg.lstsq(np.transpose(moved), -errors, rcond=1e-4)[0]
            values = np.clip(now + shares * (ends - now), low, high)
            other = chosen | dict(zip(names, values.tolist(), strict=True))
            if not self._error(other) < _MUCH_BETTER * self._error(chosen):
                break
            chosen = other
        return chosen

    def _error(self, chosen: Chosen) -> float:
        return sum(float(self._measured(case, chosen)["power"]) for case in self._cases)

    def _errors(self, chosen: Chosen) -> np.ndarray:
        return np.concatenate([self._measured(case, chosen)["errors"] for case in self._cases])

    def _measured(self, case: str, chosen: Chosen) -> Arrays:
        """Only the errors are stored, so the key covers what they were measured against."""
        (run,) = self._work.runs([case])
        given = {name: np.array(value, np.float32) for name, value in chosen.items()}
        key = content_key(case=run.keys[0].input_key, settings=chosen, model=self._expected[case])
        errors = Run(
            [CaseKey(f"settings {key[:16]}", key, control=True)],
            lambda: run.feed() | given,
            lambda outputs: [self._errors_of(case, run.split(outputs)[0])],
        )
        if (found := run_wrong(self._loop, errors)) is None:
            raise StepError("it refuses one of its own settings")
        return found

    def _errors_of(self, case: str, outputs: Arrays) -> Arrays:
        """Each output's are in units of its own size."""
        got, errors = self._judge.as_compared(case, outputs), [np.zeros(1)]
        for name, output in self._judge.outputs.items():
            expected, counted = output.signal(case)
            if expected.dtype.kind == "f" and counted.any() and got[name].shape == expected.shape:
                size = np.linalg.norm(expected[counted].astype(float)) or 1
                error = (got[name][counted].astype(float) - expected[counted]) / size
                errors.append(np.nan_to_num(error, nan=1, posinf=1, neginf=-1))
        whole = np.concatenate(errors)
        return {
            "power": np.asarray(whole @ whole),
            "errors": whole[:: len(whole) // _KEPT_VALUES + 1],
        }
