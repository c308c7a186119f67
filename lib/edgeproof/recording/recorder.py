"""Run a torch module for its outputs, for how far its own rounding moves them, and for a trace."""

import copy
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import Any

import numpy as np

from edgeproof.compare.inference import infer
from edgeproof.compare.kinds.registry import parse_meaning
from edgeproof.compare.meaning import masks
from edgeproof.compare.noise import Rounding
from edgeproof.errors import StepError, require
from edgeproof.graphs import Tensor
from edgeproof.recording.tracing import trace
from edgeproof.storage.arrays import Arrays, stacked, widened

_Parameters = Callable[[], dict[str, Any]]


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
            self.meanings = {
                n: parse_meaning(m, f"meanings[{n!r}]") for n, m in (meanings or {}).items()
            }
        except StepError as error:
            raise ValueError(str(error)) from None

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
        inputs = self.inputs(given)  # copied first, since a module may change them in place
        return inputs, self.outputs(given)

    def outputs(self, given: Any) -> Arrays:
        positional, keywords = _arguments(given)
        with self._evaluating():
            outputs = self._by_name(self._module(*positional, **keywords))
        if unknown := self.meanings.keys() - outputs.keys():
            raise ValueError(
                f"meanings names {min(unknown)!r}, but the outputs are {list(outputs)}"
            )
        return outputs

    def as_arrays(self, compute: Callable[[Any], Mapping[str, Any]], case: Any) -> Arrays:
        """What other code computes with the module."""
        with self._evaluating():
            return {name: _as_array(name, values) for name, values in compute(case).items()}

    def _by_name(self, result: Any) -> Arrays:
        if isinstance(result, Mapping):
            return _named(list(result.values()), self._output_names, list(result))
        several = isinstance(result, tuple | list)
        # A list under one name is a sequence.
        one_sequence = (
            isinstance(result, list) and len(result) != len(self._output_names or ()) == 1
        )
        values = list(result) if several and not one_sequence else [result]
        return _named(values, self._output_names, [f"output_{n}" for n in range(len(values))])

    def rounding(
        self, given: Any, inputs: Arrays, outputs: Arrays, parameters: _Parameters | None = None
    ) -> dict[str, Rounding]:
        """For each float output. Empty if the module does not run in float64.

        `parameters` stands in for `parameters_in_float64`, so that several calls can share those.
        """
        exact = self._in_float64(given, parameters or self.parameters_in_float64)
        found = {}
        for name, values in outputs.items():
            if (
                values.dtype.kind == "f"
                and values.size
                and np.shape(exact.get(name, ())) == values.shape
            ):
                stated = self.meanings.get(name, {})
                meaning = infer([name], Tensor("float32", None), [(values, inputs)], stated)
                counted = meaning.counted(values.shape, inputs) & ~masks(values)
                found[name] = Rounding.between(values, exact[name], counted)
        return found

    def parameters_in_float64(self) -> dict[str, Any]:
        return {name: self._doubled(x) for name, x in self._module.named_parameters()}

    def _doubled(self, tensor: Any) -> Any:
        floats = self._torch.is_tensor(tensor) and tensor.is_floating_point()
        return tensor.detach().double() if floats else tensor

    def _in_float64(self, given: Any, parameters: _Parameters) -> Arrays:
        module = self._module
        try:
            state = parameters() | {n: self._doubled(x) for n, x in module.named_buffers()}
            positional, keywords = _arguments(_mapped(given, self._doubled))
            with self._evaluating():
                call = self._torch.func.functional_call
                return self._by_name(call(module, state, tuple(positional), keywords))
        except Exception:  # the user's module may raise anything on a type that it never met
            return {}


def _arguments(given: Any) -> tuple[Sequence[Any], dict[str, Any]]:
    if isinstance(given, Mapping):
        return (), dict(given)
    return given if isinstance(given, tuple | list) else (given,), {}


def _mapped(given: Any, change: Any) -> Any:
    positional, keywords = _arguments(given)
    return {name: change(x) for name, x in keywords.items()} or tuple(map(change, positional))


def cloned(case: Any) -> Any:
    return _mapped(case, lambda x: x.detach().clone() if hasattr(x, "detach") else copy.copy(x))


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
