"""A copy of an ONNX graph in which every fp16 tensor is really rounded, and its range is measured.

ONNX Runtime's CPU provider computes fp16 nodes in fp32, and drops the casts between them, so
nothing overflows there. Two Identity nodes behind a tensor keep its cast: one alone would be moved
to fp32 too. Making the copy needs `onnx`; running it does not.
"""

import graphlib
import heapq
import json
import shutil
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from edgeproof.backends.onnx.reading import read_onnx
from edgeproof.errors import StepError, first_line, install_advice, require
from edgeproof.graphs import Graph
from edgeproof.graphs.copies import RANGES
from edgeproof.storage.files import write_bytes
from edgeproof.storage.keys import content_key

_METHOD = 1  # stored runs are filed under it
_FLOAT, _HALF, _INT64 = 1, 10, 7  # codes of onnx.proto
_TAKES_ANY_LOW = ("Softmax", "Attention", "Exp", "Sigmoid", "Relu", "Shape", "Equal", "IsInf")
_PASSES_A_MASK_ON = {
    "Add", "Cast", "CastLike", "Clip", "Concat", "Div", "Expand", "Gather", "Identity", "Max",
    "Min", "Mul", "ReduceMax", "Reshape", "ScatterND", "Slice", "Squeeze", "Sub", "Tile",
    "Transpose", "Trilu", "Unsqueeze", "Where",
}  # fmt: skip
_MAY_GIVE_NO_NUMBERS = ("Sequence", "Optional", "ZipMap", "String", "Token", "If", "Loop", "Scan")


def has_fp16(graph: Graph) -> bool:
    ends = (tensor.dtype for tensor in (*graph.inputs.values(), *graph.outputs.values()))
    return "float16" in {*graph.rounds_to, *graph.weights, *ends}


@dataclass(frozen=True)
class RoundedCopy:
    """Runs in the check loop as a nudged copy does."""

    graph: Graph = field(compare=False)
    root: Path
    of_fp32: bool = False  # measure the fp32 tensors instead, to see which would not fit

    name, inputs_only = f"fp16-{_METHOD}", False

    @property
    def for_a_host(self) -> Path:
        key = content_key(graph=self.graph.path, method=_METHOD)
        return self.root / "cache" / "fp16" / f"{key[:32]}.pb"

    @property
    def can_be_built(self) -> bool:
        return find_spec("onnx") is not None

    @property
    def obstacle(self) -> str:
        if self.can_be_built or self.for_a_host.is_file():
            return ""
        return f"To check it, install onnx. {install_advice('onnx', 'onnx-tools')}"

    def write_for_a_host(self) -> Path:
        if self.can_be_built:
            write_bytes(self.for_a_host, self._build())
        return self.for_a_host

    def write(self, folder: Path) -> Graph:
        path = self.graph.copy_to(folder).path
        if self.can_be_built:
            path.write_bytes(self._build())
        else:
            shutil.copyfile(self.for_a_host, path)
        return read_onnx(path)

    def _build(self) -> bytes:
        onnx = require("onnx", "onnx-tools")
        try:
            model = onnx.load(self.graph.path, "protobuf", load_external_data=False)
            if model.functions:
                model = require("onnx.inliner", "onnx-tools").inline_local_functions(model)
            _sort(model.graph)
            with suppress(onnx.shape_inference.InferenceError):  # then more tensors are rounded
                model = onnx.shape_inference.infer_shapes(model)
            _Editor(onnx, _FLOAT if self.of_fp32 else _HALF).edit(model)
            return bytes(model.SerializeToString())
        except Exception as error:  # protobuf's and onnx's share no base class
            raise StepError(f"onnx cannot edit {self.graph.path} ({first_line(error)}).") from error


def _subgraphs(node: Any) -> list[Any]:
    return [g for a in node.attribute for g in ([a.g] if a.HasField("g") else a.graphs)]


def _reads(node: Any) -> Iterator[str]:
    yield from node.input
    yield from (name for graph in _subgraphs(node) for n in graph.node for name in _reads(n))


def _replace_nodes(graph: Any, nodes: list[Any]) -> None:
    count = len(graph.node)
    graph.node.extend(nodes)
    del graph.node[:count]


def _sort(graph: Any) -> None:
    """Into running order, and else as in the file. Converters to fp16 leave their casts last."""
    maker = {name: n for n, node in enumerate(graph.node) for name in node.output if name}
    needs = {n: {maker[x] for x in _reads(node) if x in maker} for n, node in enumerate(graph.node)}
    sorter, ready, nodes = graphlib.TopologicalSorter(needs), list[int](), []
    sorter.prepare()
    while sorter.is_active():
        for number in sorter.get_ready():
            heapq.heappush(ready, number)
        nodes.append(graph.node[number := heapq.heappop(ready)])
        sorter.done(number)
    _replace_nodes(graph, nodes)


def _masks(graph: Any) -> set[str]:
    """The tensors in which -inf does no harm, as they lead only into a softmax or its like."""
    harmful: dict[str, bool] = defaultdict(bool, {value.name: True for value in graph.output})
    for node in reversed(graph.node):
        if not any(word in node.op_type for word in _TAKES_ANY_LOW):
            passes = node.op_type in _PASSES_A_MASK_ON and not any(harmful[x] for x in node.output)
            for name in _reads(node):
                harmful[name] |= not passes
    return {name for node in graph.node for name in node.output if not harmful[name]}


class _Editor:
    def __init__(self, onnx: Any, measured_type: int) -> None:
        self._helper, self._type = onnx.helper, measured_type
        self._added: list[Any] = []

    def _add(self, operator: str, *inputs: str, **attributes: Any) -> str:
        name = f"{RANGES}:{len(self._added)}"
        self._added.append(self._helper.make_node(operator, inputs, [name], **attributes))
        return name

    def _constant(self, kind: int, value: float) -> str:
        return self._add("Constant", value=self._helper.make_tensor("", kind, [1], [value]))

    def edit(self, model: Any) -> None:
        graph, add, masks = model.graph, self._add, _masks(model.graph)
        large = self._constant(_HALF, 300)
        planted = add("Sqrt", add("Identity", add("Identity", add("Mul", large, large))))
        tensors = [(planted, "", True), *self._round(graph)]
        flat, zero, ends = self._constant(_INT64, -1), self._constant(_FLOAT, 0), []
        for name, _, _ in tensors:  # with a zero, as a tensor may be empty
            values = add("Concat", add("Reshape", add("Cast", name, to=_FLOAT), flat), zero, axis=0)
            ends += [add("ReduceMax", values), add("ReduceMin", values)]
        self._added.append(self._helper.make_node("Concat", ends, [RANGES], axis=0))
        graph.node.extend(self._added)
        graph.output.append(self._helper.make_tensor_value_info(RANGES, _FLOAT, [len(ends)]))
        listed = [{"node": n, "mask": x in masks, "typed": typed} for x, n, typed in tensors]
        model.metadata_props.add(key=RANGES, value=json.dumps(listed))
        if not any(entry.domain in ("", "ai.onnx") for entry in model.opset_import):
            model.opset_import.add(version=13)

    def _round(self, graph: Any) -> list[tuple[str, str, bool]]:
        """Returns each tensor to measure, its node, and whether its type is known."""
        types = {v.name: v.type for v in (*graph.value_info, *graph.output) if v.type.ByteSize()}
        tensors, nodes = [], []
        computed = {value.name for value in graph.input}
        for node in graph.node:
            nodes.append(node)
            for subgraph in _subgraphs(node):
                self._round(subgraph)
            label, reads = node.name or "".join(node.output[:1]), set(_reads(node))
            if from_inputs := not computed.isdisjoint(reads):
                computed.update(node.output)
            for place, name in enumerate(node.output if reads else ()):
                typed = name in types
                if typed and types[name].tensor_type.elem_type != self._type:
                    continue
                if not name or not typed and any(w in node.op_type for w in _MAY_GIVE_NO_NUMBERS):
                    continue
                node.output[place], between = f"{RANGES}:raw:{name}", f"{RANGES}:half:{name}"
                nodes.append(self._helper.make_node("Identity", [node.output[place]], [between]))
                nodes.append(self._helper.make_node("Identity", [between], [name]))
                tensors.append((name, label, typed and from_inputs))
        _replace_nodes(graph, nodes)
        return tensors
