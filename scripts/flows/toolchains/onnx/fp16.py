"""Convert an ONNX graph of ours to fp16, with the nodes that would overflow kept in fp32."""

import math
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from edgeproof.backends.onnx.fp16_copy import RoundedCopy
from edgeproof.backends.options import RunOptions
from edgeproof.backends.registry import read_graph
from edgeproof.check.fp16_check import judge_rounded, measure_ranges
from edgeproof.compare.judge import Judge
from edgeproof.compare.limits import Limits
from edgeproof.console import chatter_to, say
from edgeproof.errors import require
from edgeproof.graphs.precision import HALF_MAX
from edgeproof.running.loop import CheckLoop
from edgeproof.running.references import open_reference
from edgeproof.running.workload import Workload
from edgeproof.steps.step import Step
from flows.toolchains.onnx import files
from flows.toolchains.onnx.onnx_export import EXTRA, halved

# Tried in turn: no node, those that overflow, and those too that rounding could push over.
_LEAST_PEAKS = (np.inf, HALF_MAX, HALF_MAX / 2)


def write_fp16(
    step: Step, source: Path, target: Path, references: Sequence[Path], options: RunOptions
) -> list[str]:
    """Returns the nodes that stay in fp32. With no references, no range is measured."""
    graph, peaks = read_graph(source), dict[str, float]()
    for path in references:
        with CheckLoop(step, graph, options, keep=False) as loop:
            work = Workload(graph, open_reference(step, path, graph))
            ranges = measure_ranges(loop, work, RoundedCopy(graph, step.root, of_fp32=True))
        for node, peak in zip(ranges.nodes, ranges.highest, strict=True):
            peaks[node] = max(peak, peaks.get(node, 0))

    choices = dict.fromkeys(
        frozenset(node for node in peaks if least < peaks[node] < np.inf) for least in _LEAST_PEAKS
    )
    for number, too_large in enumerate(choices, 1):
        with chatter_to(step.log()):
            model = require("onnx", EXTRA).load(source)
            exact, scalars = _index_arithmetic(model.graph)
            model, kept = keep_in_fp32(halved(model), too_large | exact, scalars)
            files.save(model, target)
        if number == len(choices) or not any(
            _overflows(step, target, r, options) for r in references
        ):
            break
    if kept:
        say(f"{len(kept)} nodes stay in fp32, as fp16 cannot hold their values")
    return kept


def _overflows(step: Step, path: Path, reference_path: Path, options: RunOptions) -> bool:
    """Whether it fails, and a tensor overflows."""
    graph = read_graph(path)
    work = Workload(graph, reference := open_reference(step, reference_path, graph))
    with CheckLoop(step, graph, options, keep=False) as loop:
        ranges = measure_ranges(loop, work, copy := RoundedCopy(graph, step.root))
        if not any(map(ranges.first_overflow, work.cases)):
            return False
        judge = Judge(graph.outputs, reference, Limits.of("fp16"))
        return not judge_rounded(loop, judge, work, copy, ranges)[0].passed


def _index_arithmetic(graph: Any) -> tuple[set[str], dict[str, np.ndarray]]:
    """The nodes that compute integers from integers by way of floats, as T5 does its position
    buckets, where fp16 would pick another row. Also the graph's float scalars, unrounded."""
    onnx, exact = require("onnx", EXTRA), set[str]()
    typed = (*graph.input, *graph.value_info, *graph.output)
    floats = {v.name for v in typed if v.type.tensor_type.elem_type == onnx.TensorProto.FLOAT}
    stored = [t for t in graph.initializer if t.data_type == onnx.TensorProto.FLOAT]
    floats.update(tensor.name for tensor in stored)
    scalars = {t.name: onnx.numpy_helper.to_array(t) for t in stored if math.prod(t.dims) == 1}
    behind = {name: set[str]() for name in scalars}  # of each float made of no weight and no input
    for node in graph.node:
        read = [name for name in node.input if name in floats]
        if all(name in behind for name in read):
            makers = set[str]().union(*(behind[name] for name in read))
            behind |= {name: {*makers, node.name} for name in node.output if name in floats}
            exact |= makers if node.op_type == "Cast" and node.output[0] not in floats else set()
    return exact, scalars


def keep_in_fp32(
    proto: Any, too_large: Collection[str], scalars: Mapping[str, np.ndarray]
) -> tuple[Any, list[str]]:
    """Those nodes and their readers compute in fp32. Their weights stay stored in fp16."""
    if not too_large:
        return proto, []
    ir = require("onnx_ir", EXTRA)
    model = ir.from_proto(proto)
    widener, kept = _Widener(ir, model.graph, scalars), []
    large: set[Any] = set()  # the values that fp16 cannot hold
    for node in list(model.graph):
        reads_large = any(widener.wide_form(value) in large for value in node.inputs)
        if not (reads_large or node.name in too_large):
            continue
        if node.name in too_large or node.op_type == "Cast":  # the converter adds casts of its own
            large.update(filter(widener.is_float, node.outputs))
        kept.append(node.name)
        widener.widen(node)
    model.graph.sort()
    require("onnx_ir.passes.common", EXTRA).RemoveUnusedNodesPass()(model)
    return ir.to_proto(model), kept


class _Widener:
    """Makes nodes compute in fp32, with casts where they meet those in fp16."""

    def __init__(self, ir: Any, graph: Any, scalars: Mapping[str, np.ndarray]) -> None:
        self._ir, self._graph, self._scalars = ir, graph, scalars
        self._half, self._full = ir.DataType.FLOAT16, ir.DataType.FLOAT
        self._wide_forms: dict[Any, Any] = {}

    def wide_form(self, value: Any) -> Any:
        """The fp32 value that it was cast from or to; or else the value itself."""
        return self._wide_forms.get(value, value)

    def is_float(self, value: Any) -> bool:
        return value.dtype in (self._half, self._full)

    def widen(self, node: Any) -> None:
        for place, value in enumerate(node.inputs):
            if value is not None and value.dtype == self._half:
                node.replace_input_with(place, self._widened(value))
        if node.op_type == "Cast" and node.attributes.get_int("to") == self._half:
            node.attributes["to"] = self._ir.AttrInt64("to", self._full)
        for value in node.outputs:
            if value.dtype == self._half:
                self._widen_output(value)

    def _widened(self, value: Any) -> Any:
        if value in self._wide_forms:
            return self._wide_forms[value]
        if value.name in self._scalars:  # as it was before it was rounded
            tensor = self._ir.tensor(self._scalars[value.name], name=f"{value.name}_float")
            wide = self._ir.val(tensor.name, const_value=tensor)
            self._graph.register_initializer(wide)
        else:
            wide = self._cast(value, self._full)
        self._wide_forms[value] = wide
        return wide

    def _widen_output(self, value: Any) -> None:
        uses = list(value.uses())
        value.type = self._ir.TensorType(self._full)
        narrow = self._cast(value, self._half)
        self._wide_forms[narrow] = value
        for reader, place in uses:
            reader.replace_input_with(place, narrow)

    def _cast(self, value: Any, dtype: Any) -> Any:
        cast = self._ir.val(f"{value.name}_{dtype.name.lower()}", dtype, value.shape)
        node = self._ir.node("Cast", [value], {"to": dtype}, outputs=[cast], name=cast.name)
        self._graph.append(node)
        return cast
