"""Record, beside a reference, what its samples do not hold: other sizes, and the model's stream on
its own state."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from edgeproof.compare.metrics import agreement_db
from edgeproof.errors import require
from edgeproof.graphs.sizes import Bounds
from edgeproof.graphs.state import state_by_names
from edgeproof.recording.other_sizes import Feed, FreeSizes, OtherSizes
from edgeproof.recording.recorder import Recorder
from edgeproof.recording.writing import ReferenceWriter
from edgeproof.storage.arrays import Arrays
from edgeproof.storage.files import sha256_file
from edgeproof.storage.unseen_file import SIZE, STREAM, unseen_file

_SAMPLES_READ = 32
# By the graph's precision: from this drift on, PyTorch's stream is itself a matter of rounding.
_OWN_DRIFT_DB = {"fp32": 80, "lower": 50}
_SAME_STATE_DB = 100

Stream = dict[str, tuple[Feed, Arrays]]  # each step's feed, and the state after it


@dataclass(frozen=True)
class Unseen:
    feeds: Mapping[str, Feed]  # the samples, in the user's order
    as_case: Callable[[Feed], Any] = lambda feed: feed  # that the recorder takes
    state: Mapping[str, Any] = field(default_factory=dict)  # by each output, its key in a feed
    free_sizes: FreeSizes | None = None
    bounds: Bounds = field(default_factory=dict)
    has_free_axes: bool = True
    _recorded: dict[str, Arrays] = field(default_factory=dict)  # the state after each sample

    def remember(self, sample: str, outputs: Arrays) -> None:
        """So that a step of the stream that is this very sample need not run again."""
        if self.state and not _has_nan(outputs):
            self._recorded[sample] = {name: outputs[name] for name in self.state}

    def write(self, recorder: Recorder, reference: Path) -> dict[str, Any]:
        """Returns what the reference is to say of it."""
        path = unseen_file(reference)
        path.unlink(missing_ok=True)
        cases, refused = self._of_other_sizes(recorder) if self.has_free_axes else ({}, [])
        facts: dict[str, Any] = {"refused": refused}
        if self.state and (nudged := self._stream(recorder, nudged=True)):
            stream, drift = self._own_stream(recorder, nudged)
            facts["steps"] = {key: _steps_above(db, drift) for key, db in _OWN_DRIFT_DB.items()}
            cases |= {f"{STREAM}{name}": feed for name, (feed, _) in stream.items()}
        if cases:
            taken = {name: self.as_case(feed) for name, feed in cases.items()}
            ReferenceWriter(recorder, taken, float64=0).write(path)
            facts["sha256"] = sha256_file(path)
        return {"unseen": facts}

    def of_another_batch(self, recorder: Recorder) -> Feed | None:
        """If the model takes one."""
        feeds = OtherSizes(self._some_samples()).of_another_batch()
        return next((feed for feed in feeds if self._outputs(recorder, feed)), None)

    def _some_samples(self) -> list[Feed]:
        names = list(self.feeds)
        return [self.feeds[name] for name in names[:: -(-len(names) // _SAMPLES_READ)]]

    def _of_other_sizes(self, recorder: Recorder) -> tuple[dict[str, Feed], list[Any]]:
        """Those that the model takes, and the shapes of those that it refuses."""
        cases, refused = dict[str, Feed](), []
        for feeds in OtherSizes(self._some_samples(), self.free_sizes, self.bounds).tries():
            for feed in feeds:
                if self._outputs(recorder, feed):
                    cases[f"{SIZE}{len(cases)}"] = feed
                    break
                inputs = recorder.inputs(self.as_case(feed))
                refused.append({name: list(values.shape) for name, values in inputs.items()})
        return cases, refused

    def _outputs(self, recorder: Recorder, feed: Feed) -> Arrays:
        """Empty if the model refuses it, or gives NaN."""
        untouched = {key: x.clone() if hasattr(x, "clone") else x for key, x in feed.items()}
        try:
            outputs = recorder.outputs(self.as_case(untouched))
        except Exception:  # the user's module may raise anything
            return {}
        return {} if _has_nan(outputs) else outputs

    def _own_stream(self, recorder: Recorder, nudged: Stream) -> tuple[Stream, list[float]]:
        """Empty where the samples are that stream. With its agreement with `nudged`, in dB."""
        if self._is_that_of_the_samples(nudged):
            return {}, [_SAME_STATE_DB] * len(nudged)
        stream = self._stream(recorder, nudged=False)
        drift = [
            min(agreement_db(own[name], other[name]) for name in self.state)
            for (_, own), (_, other) in zip(stream.values(), nudged.values(), strict=False)
        ]
        return {} if self._is_that_of_the_samples(stream) else stream, drift

    def _stream(self, recorder: Recorder, nudged: bool) -> Stream:
        """For as long as the state fits the next sample's."""
        torch, stream, state = require("torch", "torch"), {}, dict[Any, Any]()
        random = torch.Generator().manual_seed(0)
        for name, sample in self.feeds.items():
            fits = all(values.shape == sample[key].shape for key, values in state.items())
            if not (fits and (after := self._state_after(recorder, name, state))):
                break
            stream[name] = sample | state, after
            state = {
                key: torch.from_numpy(after[out].copy()).to(sample[key].dtype)
                for out, key in self.state.items()
            }
            for values in (x for x in state.values() if nudged and x.is_floating_point()):
                values *= 1 + 2.0**-23 * torch.randn(values.shape, generator=random)
        return stream if len(stream) > 1 else {}

    def _state_after(self, recorder: Recorder, name: str, state: Feed) -> Arrays:
        """Empty if the model refuses that step, or gives NaN."""
        sample = self.feeds[name]
        if name in self._recorded and all(x.equal(sample[key]) for key, x in state.items()):
            return self._recorded[name]
        outputs = self._outputs(recorder, sample | state)
        return outputs and {output: outputs[output] for output in self.state}

    def _is_that_of_the_samples(self, stream: Stream) -> bool:
        return len(stream) == len(self.feeds) and all(
            _is_the_same_state(self.feeds[name][key], feed[key])
            for name, (feed, _) in stream.items()
            for key in self.state.values()
        )


def _has_nan(outputs: Arrays) -> bool:
    return any(x.dtype.kind == "f" and np.isnan(x).any() for x in outputs.values())


def _is_the_same_state(first: Any, second: Any) -> bool:
    if first.equal(second):
        return True
    return agreement_db(*(x.float().numpy(force=True) for x in (first, second))) >= _SAME_STATE_DB


def _steps_above(least_db: float, drift_db: Sequence[float]) -> int:
    """A chaotic model magnifies the last bit of its own state."""
    return next((step for step, db in enumerate(drift_db) if db < least_db), len(drift_db))


def unseen_of(recorder: Recorder, cases: Mapping[Any, Any]) -> Unseen:
    """For cases in any form that the recorder takes, with no graph at hand."""
    first = next(iter(cases.values()))
    as_case: Callable[[Feed], Any] = dict if isinstance(first, Mapping) else _by_position

    def as_feed(case: Any) -> Feed:
        if isinstance(case, Mapping):
            return dict(case)
        return dict(enumerate(case if isinstance(case, tuple | list) else (case,)))

    feeds = {str(name): as_feed(case) for name, case in cases.items()}
    inputs, outputs = recorder.run(as_case(as_feed(first)))
    by_name = state_by_names(*({n: x.shape for n, x in side.items()} for side in (inputs, outputs)))
    key_of = dict(zip(inputs, as_feed(first), strict=True))
    return Unseen(feeds, as_case, {output: key_of[name] for output, name in by_name.items()})


def _by_position(feed: Feed) -> tuple[Any, ...]:
    return tuple(feed.values())
