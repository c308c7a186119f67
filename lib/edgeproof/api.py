"""The two calls for users' own Python: record a reference, and check a graph from a test."""

import inspect
import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from edgeproof import machine, strict_json
from edgeproof.errors import require
from edgeproof.graph_check import run_check
from edgeproof.judge import Limits
from edgeproof.reference import Arrays, write_arrays
from edgeproof.runner import CPU_PROVIDER, RunOptions
from edgeproof.step import Step

StrPath = str | os.PathLike[str]


def record_reference(
    module: Any,
    cases: Mapping[str, Any] | Sequence[Any],
    path: StrPath,
    *,
    input_names: Sequence[str] | None = None,
    output_names: Sequence[str] | None = None,
) -> Path:
    """Run a torch module in eval mode on each case, and write the reference .npz.

    A case is a dict of keyword tensors, a tuple of positional ones, or one tensor. `cases` is a
    list of them, or a dict by name. The names must be the graph's; by default inputs are named as
    in `forward`, and outputs by their dict keys or as `output_0`, `output_1` and so on.
    """
    torch = require("torch", "torch")
    named = cases.items() if isinstance(cases, Mapping) else enumerate(cases)

    def arrays() -> Iterator[tuple[str, np.ndarray]]:
        written: set[str] = set()
        for case, given in named:
            with torch.no_grad():
                tensors = _record_case(module, given, input_names, output_names)
            for name, array in tensors.items():
                if (stored := f"{case}_{name}") in written:
                    raise ValueError(f"two arrays would be named {stored!r}: rename a case")
                written.add(stored)
                yield stored, array
        if not written:
            raise ValueError("there are no cases to record")

    modes = [(part, part.training) for part in module.modules()]
    try:
        module.eval()
        write_arrays(Path(path), arrays())
    finally:
        for part, training in modes:
            part.training = training
    return Path(path)


def _record_case(
    module: Any, given: Any, input_names: Sequence[str] | None, output_names: Sequence[str] | None
) -> Arrays:
    keywords = dict(given) if isinstance(given, Mapping) else {}
    positional = () if keywords else given if isinstance(given, tuple | list) else (given,)
    parameters = list(inspect.signature(module.forward).parameters)
    # Copied before the call, since a module may change its inputs in place.
    inputs = _named([*positional, *keywords.values()], input_names, list(keywords) or parameters)
    result = module(*positional, **keywords)
    if isinstance(result, Mapping):
        values, names = list(result.values()), list(result)
    else:
        values = list(result) if isinstance(result, tuple | list) else [result]
        names = [f"output_{index}" for index in range(len(values))]
    outputs = _named(values, output_names, names)
    if both := inputs.keys() & outputs.keys():
        raise ValueError(f"{min(both)!r} names an input and an output: give output_names")
    return {**inputs, **outputs}


def _named(values: list[Any], given: Sequence[str] | None, default: Sequence[str]) -> Arrays:
    names = list(default[: len(values)] if given is None else given)
    if len(set(names)) != len(values) or len(names) != len(values):
        raise ValueError(f"{len(values)} tensors need as many different names, not {names}")
    arrays = {}
    for name, value in zip(names, values, strict=True):
        if str(getattr(value, "dtype", "")) == "torch.bfloat16":  # float32 holds it exactly
            widened = np.dtype(np.float32, metadata={"widened_from": "bfloat16"})
            value = value.detach().float().cpu().numpy().view(widened)
        elif hasattr(value, "detach"):
            value = value.detach().cpu().numpy()
        if not isinstance(value, np.ndarray | int | float):
            raise TypeError(f"{name} is a {type(value).__name__}: wrap the module to give tensors")
        arrays[name] = np.array(value)
    return arrays


def assert_graph_matches(
    graph: StrPath,
    reference: StrPath,
    *,
    precision: str = "fp32",
    provider: str = CPU_PROVIDER,
    logits: Collection[str] | None = None,
    exclude: Collection[str] = (),
    root: StrPath = ".",
    **limits: float,
) -> dict[str, Any]:
    """What `check_graph.py` does. Returns the report on a pass; otherwise raises AssertionError.

    `limits` overrides gates by their flags' names, such as `min_row_snr_db=60`.
    """
    __tracebackhide__ = True  # pytest shows the caller's line
    gates = Limits.of(precision, **limits)
    options = RunOptions(machine.default_threads(4), provider)
    report = Path(root, "results", f"check_{Path(graph).stem}_{precision}.json")
    with Step("check_graph", report, Path(root)) as step:
        run_check(
            step, Path(graph), Path(reference), gates, options, logits=logits, exclude=exclude
        )
    if step.verdict == "incomplete":  # with no deadline, that is Ctrl-C
        raise KeyboardInterrupt
    if step.verdict != "pass":
        raise AssertionError(f"{step.verdict}: {step.message} [{report}]")
    return strict_json.plain(step.document())
