"""MODEL=<file>.py:<function>: any torch.nn.Module with its cases, from the user's own code."""

import inspect
import runpy
import sys
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from edgeproof.compare.metrics import agreement_db
from edgeproof.compare.reference import Reference
from edgeproof.console import chatter_to
from edgeproof.errors import StepError, first_line, require
from edgeproof.graphs.state import NONE, State, state_by_names
from edgeproof.recording.model_file import write_model_file
from edgeproof.recording.recorder import Recorder
from edgeproof.running import example
from edgeproof.steps.step import Step
from edgeproof.storage import strict_json
from edgeproof.storage.arrays import Arrays
from edgeproof.storage.files import existing_file
from edgeproof.storage.folders import Origin
from edgeproof.storage.keys import content_key
from edgeproof.storage.sealed import kept_folder
from flows.models import tasks
from flows.models.files_read import FilesRead
from flows.models.own_labels import Labelled
from flows.models.parts import Case, Feed, Feeds, Part, Wanted, as_module
from flows.sources.earlier import put_older_aside

_SAMPLED_VALUES = 16
_CASES_RUN_AGAIN, _CASES_IN_THE_KEY = 8, 128
_SAME_HALVES_DB = 25
_SAME_ANSWERS_DB = 50  # another processor's sums round otherwise


def is_own(model: str) -> bool:
    return model.rpartition(".py:")[2].isidentifier() and ".py:" in model


@dataclass(frozen=True)
class _Built:
    """What the user's function returns. Both mappings are by the names of the cases."""

    module: Any
    cases: dict[str, Any]
    labels: dict[str, Any]

    @classmethod
    def of(cls, returned: Any, source: str) -> "_Built":
        torch = require("torch", "torch")
        is_whole = isinstance(returned, tuple | list) and len(returned) in (2, 3)
        if not (is_whole and isinstance(returned[0], torch.nn.Module)):
            raise _no_model(source)
        module, cases, *rest = returned
        labels = rest[0] if rest else None
        if isinstance(cases, torch.utils.data.DataLoader) and labels is None:
            batches = list(cases)
            has_labels = all(isinstance(x, tuple | list) and len(x) == 2 for x in batches)
            cases, labels = (
                zip(*batches, strict=True) if has_labels and batches else (batches, None)
            )
        if not (named := _by_name(cases)):
            raise _no_model(source)
        given = {} if labels is None else _by_name(labels)
        if labels is not None and not isinstance(labels, Mapping) and len(given) == len(named):
            given = dict(zip(named, given.values(), strict=True))
        if labels is not None and given.keys() != named.keys():
            raise StepError(
                f"{source} gives {len(named)} cases, and labels for {len(given)}. Give each case "
                "its label, or one for each of its rows."
            )
        return cls(module.eval().requires_grad_(False), named, given)


def _by_name(given: Any) -> dict[str, Any]:
    return {
        str(name): x
        for name, x in (given.items() if isinstance(given, Mapping) else enumerate(given))
    }


def _no_model(source: str) -> StepError:
    return StepError(f"{source} must return a torch.nn.Module and a list of its cases.")


class OwnModule:
    """It stands for its own source too, and has the methods of one."""

    revision = None

    def __init__(self, given: str, log: Path, root: Path) -> None:
        file, _, self._function = given.rpartition(":")
        self.given, self.log, self.source, self._root = given, log, self, root
        self._file = existing_file(Path(file).expanduser())
        self.name = f"{self._file.name}:{self._function}"
        self._files_read = FilesRead()

    @contextmanager
    def _running(self) -> Iterator[None]:
        try:
            with chatter_to(self.log), self._files_read.watching():
                yield
        except StepError:
            raise
        except (Exception, SystemExit) as error:  # the user's code may raise anything
            cause = f"{type(error).__name__}: {first_line(error)}"
            raise StepError(f"{self.given} did not run ({cause}). Fix it there.") from error

    @cached_property
    def _built(self) -> _Built:
        torch = require("torch", "torch")
        sys.path.insert(0, str(self._file.parent.resolve()))  # as `python <file>` would
        with self._running():
            names = runpy.run_path(str(self._file), run_name="edgeproof_model")
            if not callable(function := names.get(self._function)):
                raise LookupError("the file has no such function")
            torch.manual_seed(0)  # each step must get the same model from it
            return _Built.of(function(), self.given)

    @property
    def model(self) -> Any:
        return self._built.module

    @cached_property
    def _labelled(self) -> Labelled | None:
        if not self._built.labels:
            return None
        with self._running():
            outputs = Recorder(self.module).outputs(_cloned(next(iter(self._feeds.values()))))
        return Labelled.of(self._built.labels, outputs, self.given)

    @property
    def task(self) -> tasks.Task:
        return self._labelled.task if self._labelled else tasks.VALUES

    def _case(self, name: str) -> Case:
        feed = self._feeds[name]
        if not self._labelled:
            return Case(feed)
        rows, where = (
            len(max(feed.values(), key=lambda x: x.numel())),
            f"{self.given}: case {name!r}",
        )
        labels = self._labelled.of_each_row(self._built.labels[name], rows, where)
        return Case(feed, [f"row {row} of {name}" for row in range(rows)], labels=labels)

    @cached_property
    def parameters(self) -> list[str]:
        return list(inspect.signature(self.model.forward).parameters)

    @cached_property
    def _feeds(self) -> dict[str, Feed]:
        parameters, feeds = self.parameters, {}
        for name, case in self._built.cases.items():
            values = case if isinstance(case, Mapping | tuple | list) else (case,)
            feed = values if isinstance(values, Mapping) else zip(parameters, values, strict=False)
            feeds[name] = dict(feed)
            if len(feeds[name]) < len(values) or not all(map(_is_tensor, feeds[name].values())):
                raise StepError(
                    f"{self.given}: case {name!r} must hold one tensor for each of forward's "
                    "arguments that it sets. Wrap the module so that it does."
                )
        return feeds

    @cached_property
    def _weights_key(self) -> str:
        return content_key(state=_digests(self.model.state_dict()))

    @cached_property
    def weight_files(self) -> list[Path]:
        name, folder = "model.safetensors", self._root / "cache" / "merged" / self._weights_key[:20]
        kept_folder(folder, lambda empty: write_model_file(self.model, empty / name, {}))
        return [folder / name]

    def hashes(self, step: Step) -> dict[str, Any]:
        """Code may depend on anything, so only running it shows that its outputs are the same.
        Its files count too, as an export also holds the branches that no case takes."""
        with self._running():
            recorder = Recorder(self.module)
            feeds = list(self._feeds.values())[:: -(-len(self._feeds) // _CASES_IN_THE_KEY)]
            outputs = [content_key(of=recorder.outputs(_cloned(feed))) for feed in feeds]
        classes = {type(part).__module__ for part in self.model.modules()}
        files = {getattr(sys.modules.get(name), "__file__", None) for name in classes}
        return {
            "read": [step.input(file) for file in (self._file, *self._files_read.files())],
            "classes": sorted(Path(file) for file in files if file and Path(file).is_file()),
            "layers": repr(self.model),
            "weights": self._weights_key,
            "cases": [(name, _digests(feed)) for name, feed in self._feeds.items()],
            "outputs": outputs,
            "labels": [content_key(of=np.asarray(x)) for x in self._built.labels.values()],
        }

    def identity(self, step: Step) -> dict[str, Any]:
        shown = Origin.of_model(self.given, step.root).shown
        weights = {"weights_sha256": self._weights_key}
        return {"model": shown, "revision": None, **weights, "answers": self._own_answers}

    @cached_property
    def _own_answers(self) -> dict[str, Any] | None:
        """A sample of its outputs for a made-up input, by which other code with the same weights
        is told apart on any machine."""
        recorder = Recorder(self.module)
        with self._running():
            feeds = [recorder.run(_cloned(feed))[0] for feed in islice(self._feeds.values(), 8)]
        for _, described in example.attempts(feeds):
            ranges = described["inputs"]
            if outputs := self._answers_to(example.made_up(ranges)):
                padded = self._answers_to(_with_padding(example.made_up(ranges)))
                answers = {"inputs": ranges, "outputs": outputs, "outputs_with_padding": padded}
                return dict(strict_json.plain(answers))
        return None

    def _outputs_for(self, feed: Arrays) -> Arrays:
        """Empty if the model does not take that input."""
        torch, types = require("torch", "torch"), next(iter(self._feeds.values()))
        with suppress(StepError), self._running():
            tensors = {name: torch.tensor(x).to(types[name].dtype) for name, x in feed.items()}
            return Recorder(self.module).outputs(tensors)
        return {}

    def _answers_to(self, feed: Arrays) -> Arrays:
        return {
            name: np.nan_to_num(example.sample_of(values, _SAMPLED_VALUES), posinf=0, neginf=0)
            for name, values in self._outputs_for(feed).items()
        }

    def differs_from(self, step: Step, source: Mapping[str, Any]) -> str:
        """What tells it from the model of that identity; or nothing."""
        if source.get("weights_sha256") != self._weights_key:
            return "other weights"
        if not isinstance(answers := source.get("answers"), dict):
            return ""
        plain = example.made_up(strict_json.field(answers, "inputs", dict, "the model's answers"))
        for key, feed in (("outputs", plain), ("outputs_with_padding", _with_padding(plain))):
            now = self._answers_to(feed)
            for name, then in dict(answers.get(key) or {}).items():
                if not agreement_db(np.array(then), now.get(name)) >= _SAME_ANSWERS_DB:
                    return "the same weights, but gives other outputs"
        return ""

    def differs_on(self, reference: Reference) -> str:
        """The same question, asked of a reference's own inputs. It may be of a part of the model,
        so only an output that the model gives in the same shape is compared."""
        own_names = list(next(iter(self._feeds.values())))
        for case in reference.cases[:: -(-len(reference.cases) // _CASES_RUN_AGAIN)]:
            inputs, recorded = reference.as_stored(case)
            if inputs.keys() != set(own_names):
                if len(inputs) != len(own_names) or "inputs" not in reference.about:
                    return ""
                inputs = dict(zip(own_names, inputs.values(), strict=True))
            outputs = self._outputs_for(inputs).values()
            for name, then in recorded.items():
                alike = [now for now in outputs if now.shape == then.shape and now.size]
                if alike and not any(_is_the_same_output(then, now) for now in alike):
                    return f"other values in {name} for the case {case}"
        return ""

    def subject(self, step: Step, **more: Any) -> dict[str, Any]:
        return {"model": self.name, "source": Origin.of_model(self.given, step.root).id, **more}

    def take_folder(self, step: Step) -> None:
        def has_changed(mark: Mapping[str, Any]) -> bool:
            return bool(mark.get("identity") and self.differs_from(step, mark["identity"]))

        put_older_aside(step, self.given, {self._weights_key}, has_changed, self.identity(step))

    @cached_property
    def module(self) -> Any:
        by_keyword = isinstance(next(iter(self._built.cases.values())), Mapping)
        order = list(next(iter(self._feeds.values())))

        def forward(**inputs: Any) -> dict[str, Any]:
            result = self.model(**inputs) if by_keyword else self.model(*map(inputs.get, order))
            if isinstance(result, Mapping):
                return dict(result)
            several = result if isinstance(result, tuple | list) else [result]
            return {f"output_{n}": values for n, values in enumerate(several)}

        return as_module(forward, self.model)

    def _is_a_stream(self, feed: Feed, stated: State) -> bool:
        if stated:
            return stated != NONE
        with self._running():
            sides = Recorder(self.module).run(_cloned(feed))
        return bool(state_by_names(*({n: x.shape for n, x in side.items()} for side in sides)))

    def part(self, wanted: Wanted) -> Part:
        if wanted.inputs:
            raise StepError(f"{self.given} gives its own cases. Leave INPUTS= out.")
        cases, notes = {name: self._case(name) for name in self._feeds}, list[str]()
        if wanted.fixed or wanted.batch:
            cases, notes = _of_one_shape(cases, wanted)
        names = list(cases)  # they may be sorted by class or by size
        search, held_out = names[1::3] or names, [x for n, x in enumerate(names) if n % 3 != 1]
        if self._is_a_stream(cases[names[0]].feed, wanted.state):
            search, held_out = names[: len(names) // 3] or names, names[len(names) // 3 :]
        largest = max(cases.values(), key=lambda case: sum(x.numel() for x in case.feed.values()))
        sets = ({name: cases[name] for name in chosen} for chosen in (search, held_out))
        rows = (next(iter(cases[name].feed.values())).shape[:1] for name in held_out)
        samples = sum(max(batch, default=1) for batch in rows)
        feeds = Feeds(next(sets), next(sets), largest.feed, samples, notes, order=names)
        if not self._labelled:
            return Part("", self.module, feeds, None)
        about_labels = {"kind": self.task.labels}
        return Part(
            "", self.module, replace(feeds, about_labels=about_labels), self._labelled.meanings
        )


def _with_padding(feed: Arrays) -> Arrays:
    """With the second half of each mask turned over, as code may treat padding otherwise."""
    padded = {name: values.copy() for name, values in feed.items()}
    for name, values in padded.items():
        is_constant = values.ndim > 1 and values.size > 0 and (values == values.flat[0]).all()
        if is_constant and (values.flat[0] == 1 or "mask" in name.lower()):
            values[..., (values.shape[-1] + 1) // 2 :] = not values.flat[0]
    return padded


def _is_the_same_output(recorded: np.ndarray, now: np.ndarray) -> bool:
    if recorded.dtype.kind != now.dtype.kind:
        return True  # a reference may hold a quantized output, which says nothing here
    least = _SAME_ANSWERS_DB if recorded.itemsize > 2 else _SAME_HALVES_DB
    return agreement_db(recorded, now) >= least


def _is_tensor(value: Any) -> bool:
    return bool(require("torch", "torch").is_tensor(value))


def _cloned(feed: Feed) -> Feed:
    return {name: values.clone() for name, values in feed.items()}


def _digests(tensors: Mapping[str, Any]) -> dict[str, str]:
    as_bytes = require("torch", "torch").uint8
    return {
        name: content_key(shape=x.shape, of=x.contiguous().reshape(-1).view(as_bytes).numpy())
        for name, x in tensors.items()
        if _is_tensor(x)
    }


def _rows_of(case: Case, rows: slice) -> Case:
    feed = {name: values[rows] for name, values in case.feed.items()}
    return Case(feed, case.names[rows], labels=case.labels[rows])


def _of_one_shape(cases: dict[str, Case], wanted: Wanted) -> tuple[dict[str, Case], list[str]]:
    """Batches of other sizes are cut to size. What still differs is left out, by name."""

    def sizes(case: Case) -> set[tuple[int, ...]]:
        return {tuple(x.shape[:1]) for x in case.feed.values()}

    def shape(case: Case) -> str:
        return str([list(x.shape) for x in case.feed.values()])

    batches = set().union(*map(sizes, cases.values()))
    size = wanted.batch or 1
    batched = () not in batches and all(len(sizes(case)) == 1 for case in cases.values())
    if batched and (len(batches) > 1 or (wanted.batch and batches != {(size,)})):
        cut = {
            f"{name}.{start}": _rows_of(case, slice(start, start + size))
            for name, case in cases.items()
            for start in range(0, min(sizes(case))[0] - size + 1, size)
        }
        cases = cut or cases
    ((usual, _),) = Counter(map(shape, cases.values())).most_common(1)
    others = [name for name, case in cases.items() if wanted.fixed and shape(case) != usual]
    notes = [f"Left out, as the graph's shapes are fixed: the cases {', '.join(others)}."]
    return {name: case for name, case in cases.items() if name not in others}, notes * bool(others)
