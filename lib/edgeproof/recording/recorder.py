"""Record a torch module's outputs, what they mean, and how far its own rounding moves them."""

import copy
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from edgeproof.compare.cases import LABEL
from edgeproof.compare.inference import infer
from edgeproof.compare.kinds.registry import parse_meaning
from edgeproof.compare.meaning import masks
from edgeproof.compare.noise import Rounding
from edgeproof.compare.reference import AS_OUTPUT
from edgeproof.errors import StepError, require
from edgeproof.graphs import Tensor
from edgeproof.recording.model_file import model_file, write_model_file
from edgeproof.recording.tracing import trace
from edgeproof.storage import strict_json
from edgeproof.storage.arrays import Arrays, stacked, widened, write_arrays
from edgeproof.storage.files import sha256_file

FLOAT64_CASES = 4
_TRACED_CASES = 8


class Recorder:
    """A case is a dict of keyword tensors, a tuple of positional ones, or one tensor."""

    def __init__(
        self,
        module: Any,
        input_names: Sequence[str] | None = None,
        output_names: Sequence[str] | None = None,
        meanings: Mapping[str, Any] | None = None,
    ) -> None:
        self._torch, self._module = require("torch", "torch"), module
        self._input_names, self._output_names = input_names, output_names
        try:
            self._meanings = {
                n: parse_meaning(m, f"meanings[{n!r}]") for n, m in (meanings or {}).items()
            }
        except StepError as error:
            raise ValueError(str(error)) from None

    def write(
        self,
        cases: Mapping[Any, Any],
        path: Path,
        float64: int = FLOAT64_CASES,
        compress: bool = False,
        about: Mapping[str, Any] | None = None,
        samples: Callable[[Any], Sequence[str]] = lambda case: (),
        labels: Callable[[Any], Sequence[Any]] = lambda case: (),
        about_labels: Mapping[str, Any] | None = None,
        library: Callable[[Any], Mapping[str, Any]] = lambda case: {},
        advance: Callable[[int], object] = lambda count: None,
        keep: Any = None,
        last: Callable[[], Mapping[str, Any]] = dict,
    ) -> None:
        """`float64` cases, spread evenly, are run a second time in that type.

        `about` is stored for the whole; `samples` names the rows of a case, and `labels` gives
        theirs. What `library` gives for a case takes the place of the module's own outputs. The
        weights of the module `keep` are stored beside the reference, with some cases' traces.
        `last` may run the module further, and what it gives is stored for the whole too.
        """
        facts: dict[str, dict[str, Any]] = {}
        sample = list(cases)[:: max(len(cases) // max(float64, 1), 1)][:float64]
        written: set[str] = set()
        traced = list(cases)[:: -(-len(cases) // _TRACED_CASES) or 1] if keep is not None else []
        originals = {case: _mapped(cases[case], _cloned) for case in traced}

        def arrays() -> Iterator[tuple[str, np.ndarray]]:
            kept: dict[Any, Any] = {}
            for case, given in cases.items():
                untouched = _mapped(given, _cloned) if case in sample else None
                inputs, outputs = self.run(given)
                with self._evaluating():
                    theirs = {name: _as_array(name, x) for name, x in library(case).items()}
                names = {name: f"{case}_{name}{AS_OUTPUT * (name in inputs)}" for name in outputs}
                found = {f"{case}_{name}": values for name, values in inputs.items()}
                found |= {names[name]: theirs.get(name, x) for name, x in outputs.items()}
                if repeated := written.intersection(found):
                    raise ValueError(f"two arrays would be named {min(repeated)!r}: rename a case")
                if not written:  # a graph that only numbers its tensors is matched by this order
                    facts[next(iter(found))] = {"inputs": list(inputs), "outputs": list(outputs)}
                    facts[next(iter(found))] |= about or {}
                for stored in names.values() if samples(case) else ():
                    facts.setdefault(stored, {})["samples"] = samples(case)
                for name, meaning in self._meanings.items():
                    facts.setdefault(names[name], {})["meaning"] = meaning
                written.update(found)
                kept |= {case: (untouched, inputs, outputs, names)} if case in sample else {}
                yield from found.items()
                yield from ((f"{case}_{LABEL}{row}", x) for row, x in enumerate(labels(case)))
                advance(1)
            if not written:
                raise ValueError("there are no cases to record")
            if about_labels:
                yield f"{LABEL}s", np.frombuffer(strict_json.encode(about_labels), np.uint8)
            # Last, so that a module which keeps a state gives every case as it would have.
            for given, inputs, outputs, names in kept.values():
                for name, rounding in self.rounding(given, inputs, outputs).items():
                    facts.setdefault(names[name], {})["rounding"] = list(vars(rounding).values())

            if keep is not None:
                traces = {str(case): self.trace(given) for case, given in originals.items()}
                write_model_file(keep, model_file(path), traces)
                beside = {"paths": [], "sha256": sha256_file(model_file(path))}
                next(iter(facts.values()))["weights"] = [beside]
            next(iter(facts.values())).update(last())

        write_arrays(path, arrays(), compress, facts)

    def trace(self, given: Any) -> list[dict[str, Any]]:
        """Empty for a module that takes no hooks, as a scripted one."""
        positional, keywords = _arguments(given)
        with suppress(RuntimeError, TypeError, AttributeError), self._evaluating():
            return trace(self._module, lambda: self._module(*positional, **keywords))
        return []

    @contextmanager
    def _evaluating(self) -> Iterator[None]:
        modes = [(part, part.training) for part in self._parts if part.training]
        try:
            if modes:
                self._module.eval()
            with self._torch.no_grad():
                yield
        finally:
            for part, training in modes:
                part.training = training

    @cached_property
    def _parts(self) -> list[Any]:
        return list(self._module.modules())

    @cached_property
    def _parameters(self) -> list[str]:
        return list(inspect.signature(self._module.forward).parameters)

    def inputs(self, given: Any) -> Arrays:
        positional, keywords = _arguments(given)
        values = [*positional, *keywords.values()]
        return _named(values, self._input_names, list(keywords) or self._parameters)

    def run(self, given: Any) -> tuple[Arrays, Arrays]:
        """The inputs and the outputs, by name."""
        positional, keywords = _arguments(given)
        inputs = self.inputs(given)  # copied first, since a module may change them in place
        with self._evaluating():
            outputs = self._outputs(self._module(*positional, **keywords))
        if unknown := self._meanings.keys() - outputs.keys():
            raise ValueError(
                f"meanings names {min(unknown)!r}, but the outputs are {list(outputs)}"
            )
        return inputs, outputs

    def _outputs(self, result: Any) -> Arrays:
        if isinstance(result, Mapping):
            return _named(list(result.values()), self._output_names, list(result))
        several = isinstance(result, tuple | list)
        # A list under one name is a sequence.
        one_sequence = (
            isinstance(result, list) and len(result) != len(self._output_names or ()) == 1
        )
        values = list(result) if several and not one_sequence else [result]
        return _named(values, self._output_names, [f"output_{n}" for n in range(len(values))])

    def rounding(self, given: Any, inputs: Arrays, outputs: Arrays) -> dict[str, Rounding]:
        """For each float output. Empty if the module does not run in float64."""
        exact = self._in_float64(given)
        found = {}
        for name, values in outputs.items():
            if (
                values.dtype.kind == "f"
                and values.size
                and np.shape(exact.get(name, ())) == values.shape
            ):
                stated = self._meanings.get(name, {})
                meaning = infer([name], Tensor("float32", None), [(values, inputs)], stated)
                counted = meaning.counted(values.shape, inputs) & ~masks(values)
                found[name] = Rounding.between(values, exact[name], counted)
        return found

    def _in_float64(self, given: Any) -> Arrays:
        def doubled(tensor: Any) -> Any:
            floats = self._torch.is_tensor(tensor) and tensor.is_floating_point()
            return tensor.detach().double() if floats else tensor

        module = self._module
        try:
            state = {
                n: doubled(t) for n, t in [*module.named_parameters(), *module.named_buffers()]
            }
            positional, keywords = _arguments(_mapped(given, doubled))
            with self._evaluating():
                call = self._torch.func.functional_call
                return self._outputs(call(module, state, tuple(positional), keywords))
        except Exception:  # the user's module may raise anything on a type that it never met
            return {}


def _arguments(given: Any) -> tuple[Sequence[Any], dict[str, Any]]:
    if isinstance(given, Mapping):
        return (), dict(given)
    return given if isinstance(given, tuple | list) else (given,), {}


def _mapped(given: Any, change: Any) -> Any:
    positional, keywords = _arguments(given)
    return {name: change(x) for name, x in keywords.items()} or tuple(map(change, positional))


def _cloned(value: Any) -> Any:
    return value.detach().clone() if hasattr(value, "detach") else copy.copy(value)


def _named(values: list[Any], given: Sequence[str] | None, default: Sequence[str]) -> Arrays:
    names = list(default[: len(values)] if given is None else given)
    if len(set(names)) != len(values) or len(names) != len(values):
        raise ValueError(f"{len(values)} tensors need as many different names, not {names}")
    return {name: _as_array(name, value) for name, value in zip(names, values, strict=True)}


def _as_array(name: str, value: Any) -> np.ndarray:
    if isinstance(value, list | tuple):
        return stacked([_as_array(name, item) for item in value])
    if hasattr(value, "detach"):
        is_bfloat16 = str(value.dtype) == "torch.bfloat16"  # float32 holds it exactly
        value = widened(value.float().numpy(force=True)) if is_bfloat16 else value.numpy(force=True)
    if not isinstance(value, np.ndarray | int | float):
        raise TypeError(f"{name} is a {type(value).__name__}: wrap the module to give tensors")
    return np.array(value)
