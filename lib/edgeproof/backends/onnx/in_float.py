"""An ONNX graph in which no activation is rounded to integers, and whose weights are floats."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from edgeproof.backends.onnx.editing import Body, Node, OnnxFile, bits_of, typed
from edgeproof.backends.onnx.integer_operators import Expander
from edgeproof.backends.onnx.reading import read_onnx
from edgeproof.backends.onnx.weights import Constants, level_range, packed_matrix, packed_table
from edgeproof.graphs.kv_cache import INTEGER_TYPES, cache_tensors
from edgeproof.graphs.quantized import NotUnderstood, Places, Quantized, Rounded, Values

# ONNX Runtime would itself turn a DequantizeLinear and a MatMul into a MatMulNBits that rounds.
SESSION_CONFIG = {"session.qdq_matmulnbits_accuracy_level": "1"}
# These take quantized tensors as they are.
_MOVES = {
    "Concat", "DepthToSpace", "Expand", "Flatten", "Gather", "Identity", "MaxPool", "Pad",
    "Reshape", "Resize", "ScatterElements", "ScatterND", "Slice", "SpaceToDepth", "Split",
    "Squeeze", "TensorScatter", "Tile", "Transpose", "Unsqueeze",
}  # fmt: skip
_KEEP_SIGNS = {*_MOVES - {"Concat"}, "DequantizeLinear", "QuantizeLinear"}
# These dip below 0 by less than a step may be, so a range that starts at 0 shows no ReLU.
_SOFT_ACTIVATIONS = {
    "BiasGelu", "Celu", "Elu", "FastGelu", "Gelu", "HardSwish", "LeakyRelu", "Mish", "PRelu",
    "QuickGelu", "Selu", "Swish",
}  # fmt: skip
_PARTS_OF_ONE = {
    "Add", "Clip", "DequantizeLinear", "Div", "Erf", "HardSigmoid", "Mul", "Pow", "QuantizeLinear",
    "Sigmoid", "Softplus", "Tanh",
}  # fmt: skip
_RELU6, _WIDEST_CLIP = 6.0, 32
_OF_A_QUANTIZED_CACHE = ("k_quant_type", "v_quant_type", "kv_cache_bit_width")


@dataclass(frozen=True)
class Grid:
    """To which an activation was rounded."""

    scale: np.ndarray
    zero: np.ndarray


class OnnxInFloat:
    def __init__(self, path: Path, keeps_four_bits: bool = False) -> None:
        """With `keeps_four_bits`, such weights stay as they are stored, and take no more memory."""
        self._model = model = OnnxFile(path)
        self.metadata, self._keeps_four_bits = model.metadata, keeps_four_bits
        self.weights: list[Quantized] = []
        self._homes: dict[str, tuple[Body, str]] = {}  # of each weight: its graph, and its type
        self._constants, self._grids = Constants(model), dict[str, Grid | None]()
        self._makers: dict[str, Node] = {}
        self._readers: dict[str, list[Node]] = defaultdict(list)
        for node in _all_nodes(model.body):
            self._makers |= dict.fromkeys(node.outputs, node)
            for name in node.inputs:
                self._readers[name].append(node)
        self._relus: list[tuple[Body, Node]] = []  # whose ranges end below 6
        self._has_relu6 = False
        self._rebuilt: dict[str, tuple[Body, Node]] = {}
        carried = self._widen_cache()
        self._lower(model.body)
        self._cap_relus()
        if stray := [n for n in model.body.outputs if n in self._grids and n not in carried]:
            raise NotUnderstood(f"its output {stray[0]} is quantized")

    def _widen_cache(self) -> list[str]:
        """A quantized cache becomes float. Returns the outputs that give one."""
        body, widened = self._model.body, list[str]()
        if not cache_tensors(body.inputs):
            return widened
        outputs, graph = cache_tensors(body.outputs), read_onnx(self._model.path)
        floats = (t.dtype for t in graph.outputs.values() if t.dtype in ("float32", "float16"))
        dtype = next(floats, "float32")
        for place, past in cache_tensors(body.inputs).items():
            if place not in outputs or graph.inputs[past].dtype not in INTEGER_TYPES:
                continue
            widened.append(present := outputs[place])
            body.inputs[past], body.outputs[present] = (typed(n, dtype) for n in (past, present))
            if (maker := self._cache_writer(present)) is None:
                raise NotUnderstood(f"{past} is quantized, by no operator that is known")
            if maker.operator == "QuantizeLinear":  # a reader with another scale then shows
                self._grids[past] = self._grid(maker)
            else:
                for name in _OF_A_QUANTIZED_CACHE:
                    maker.attributes.pop(name, None)
                maker.inputs[12:14] = ["", ""]
        return widened

    def _cache_writer(self, name: str) -> Node | None:
        node = self._makers.get(name)
        if not node or node.operator in ("QuantizeLinear", "GroupQueryAttention"):
            return node
        sources = node.inputs if node.operator in _MOVES else ()
        return next(filter(None, map(self._cache_writer, sources)), None)

    def _lower(self, body: Body) -> None:
        original, body.nodes = body.nodes, []
        expander = Expander(
            self._constants,
            self._makers,
            self._readers,
            self._grids,
            partial(self._model.add, body),
        )
        for stored in original:
            for node in expander.expand(stored):
                self._makers |= dict.fromkeys(node.outputs, node)
                self._lower_node(body, node)
        for name in body.outputs:
            self._take_weight(name, [])

    def _lower_node(self, body: Body, node: Node) -> None:
        if self._constants.absorbs(node, self._readers):
            body.nodes.append(node)
            self._rebuilt[node.outputs[0]] = body, node
            return
        for name in node.inputs:
            self._take_weight(name, [node.name])
        for inner in node.bodies:
            self._lower(inner)
        lower = {
            "DynamicQuantizeLinear": self._dynamic_quantizer,
            "QuantizeLinear": self._quantizer,
            "DequantizeLinear": self._dequantizer,
            "MatMulNBits": self._packed_product,
            "MatMulBnb4": self._packed_product,
            "GatherBlockQuantized": self._packed_table,
        }.get(node.operator)
        if lower:
            body.nodes += lower(body, node)
            return
        if node.operator in _MOVES and node.inputs[0] in self._grids:
            self._move(body, node, self._grids[node.inputs[0]])
        body.nodes.append(node)

    def _move(self, body: Body, node: Node, grid: Grid | None) -> None:
        self._grids |= dict.fromkeys(node.outputs, grid)
        if not grid:
            return
        for other in filter(None, map(self._grids.get, node.inputs[1:])):
            if not (
                np.allclose(other.scale, grid.scale, 1e-5, 0) and np.all(other.zero == grid.zero)
            ):
                cause = f"{node.name or node.operator} joins integers that have different scales"
                raise NotUnderstood(cause, "give them one scale and zero point")
        if node.operator == "Pad" and self._constants[node.input(2)] and grid.scale.size == 1:
            real = (self._constants.value(node.inputs[2]) - grid.zero) * grid.scale
            node.inputs[2] = self._number(
                body, f"{node.outputs[0]}/fill", real.item(), grid.scale.dtype
            )

    def _add_weight(
        self,
        body: Body,
        dtype: str,
        name: str,
        bits: int,
        read: Callable[[], Rounded],
        shape: tuple[int, ...],
        nodes: list[str],
    ) -> str:
        self.weights.append(
            Quantized(name, shape, bits, read, list(dict.fromkeys(filter(None, nodes))))
        )
        self._homes[name] = body, dtype
        return name

    def _take_weight(self, name: str, users: list[str]) -> None:
        """What standard operators rebuild becomes one stored tensor."""
        constants = self._constants
        if name not in self._rebuilt or not constants.is_weight(name):
            return
        (body, node), known = self._rebuilt.pop(name), constants[name]
        assert known
        if self._keeps_four_bits and constants.bits(name) < 8:
            return
        facts = constants.bits(name), partial(constants.rounded, name), constants.value(name).shape
        stored = self._add_weight(
            body, known.dtype, f"{name}/restored", *facts, [*constants.nodes(name), *users]
        )
        place = next(n for n, other in enumerate(body.nodes) if other is node)
        reads = ("Gather", [stored, known.ids]) if known.ids else ("Identity", [stored])
        body.nodes[place] = Node(*reads, [name], name=node.name)

    def _grid(self, node: Node) -> Grid:
        if not all(self._constants[name] for name in node.inputs[1:] if name):
            raise NotUnderstood(f"the scale of {node.name or node.outputs[0]} is computed")
        zero = self._constants.value(node.inputs[2]) if node.input(2) else 0
        return Grid(self._constants.value(node.inputs[1]), np.asarray(zero, np.float64))

    def _number(self, body: Body, name: str, value: float, dtype: object = np.float32) -> str:
        return self._model.add(body, name, np.array(value, dtype))  # type: ignore[call-overload]

    def _dynamic_quantizer(self, body: Body, node: Node) -> list[Node]:
        self._grids[node.outputs[0]] = None
        for name, value in zip(node.outputs[1:], (1, 0), strict=False):  # its scale and zero point
            self._number(body, name, value)
        return [Node("Identity", node.inputs[:1], node.outputs[:1], name=node.name)]

    def _quantizer(self, body: Body, node: Node) -> list[Node]:
        """ONNX Runtime's quantizer drops a ReLU or a Clip whose work a range can do. Such a range
        starts at 0, or has round ends, and is a part of the computation."""
        grid = self._grids[node.outputs[0]] = self._grid(node)
        plain = Node("Identity", node.inputs[:1], node.outputs[:1], name=node.name)
        if grid.scale.size > 1 or not self._may_lack_its_activation(node.inputs[0]):
            return [plain]
        zero, step = self._constants[node.input(2)], grid.scale.item()
        levels = np.array(level_range(zero.dtype if zero else "uint8"))
        low, high = ((levels - grid.zero.item()) * step).tolist()
        start, width = round(2 * low) / 2, round(2 * (high - low)) / 2
        is_round = math.isclose(high - low, width, rel_tol=2e-6) and abs(low - start) < 0.51 * step
        if is_round and width <= _WIDEST_CLIP:
            self._has_relu6 |= (start, width) == (0, _RELU6)
            return self._clamp(body, plain, grid.scale.dtype, start, start + width)
        if low == 0:
            plain.operator = "Relu"
            self._relus += [(body, plain)] if high < _RELU6 else []
        return [plain]

    def _may_lack_its_activation(self, name: str) -> bool:
        """Not an input of the graph, nor the result of a GELU or its like, whole or in parts."""
        if not (maker := self._makers.get(name)) or maker.operator in _SOFT_ACTIVATIONS:
            return False
        if maker.operator in _KEEP_SIGNS:
            return self._may_lack_its_activation(maker.inputs[0])
        if maker.operator not in ("Mul", "Div"):
            return True
        computed = [x for x in maker.inputs if not self._constants[x]]
        if len(computed) == 1:
            return self._may_lack_its_activation(computed[0])
        return not computed or not self._sources(computed[0]) & self._sources(computed[1])

    def _sources(self, name: str, depth: int = 12) -> set[str]:
        """The tensors of which it is a function, value by value."""
        if not name or self._constants[name]:
            return set()
        if not (depth and (maker := self._makers.get(name)) and maker.operator in _PARTS_OF_ONE):
            return {name}
        return {name}.union(*(self._sources(x, depth - 1) for x in maker.inputs))

    def _clamp(self, body: Body, node: Node, dtype: object, low: float, high: float) -> list[Node]:
        name = node.outputs[0]
        ends = [self._number(body, f"{name}/end{n}", x, dtype) for n, x in enumerate((low, high))]
        raised = Node("Max", [node.inputs[0], ends[0]], [f"{name}/raised"])
        return [raised, Node("Min", [raised.outputs[0], ends[1]], [name], name=node.name)]

    def _cap_relus(self) -> None:
        """A range that ends at 6 exactly shows a ReLU6, and those that end sooner are its like."""
        for body, node in self._relus if self._has_relu6 else ():
            place = next(n for n, other in enumerate(body.nodes) if other is node)
            grid = self._grids[node.outputs[0]]
            assert grid
            body.nodes[place : place + 1] = self._clamp(body, node, grid.scale.dtype, 0, _RELU6)

    def _dequantizer(self, body: Body, node: Node) -> list[Node]:
        """With another scale or zero point than its quantizer's, it changes the values: a fault."""
        (name,), plain = node.outputs, replace(node, operator="Identity", attributes={}, domain="")
        if node.inputs[0] not in self._grids:
            return [node]
        plain.inputs, before = node.inputs[:1], self._grids[node.inputs[0]]
        if not before:
            return [plain]
        after = self._grid(node)
        gain, shift = after.scale / before.scale, (before.zero - after.zero) * after.scale
        if (gain == 1).all() and not shift.any():
            return [plain]
        terms = [
            self._number(body, f"{name}/{n}", x.flat[np.abs(x - 1 + n).argmax()], after.scale.dtype)
            for n, x in enumerate(map(np.asarray, (gain, shift)))
        ]
        scaled = Node("Mul", [node.inputs[0], terms[0]], [f"{name}/scaled"])
        return [scaled, Node("Add", [scaled.outputs[0], terms[1]], [name], name=node.name)]

    def _packed_product(self, body: Body, node: Node) -> list[Node]:
        bits, scales, value = (
            node.number("bits", 4),
            self._constants[node.inputs[2]],
            self._constants.value,
        )
        if self._keeps_four_bits and bits < 8:
            exact = {"accuracy_level": 1} if node.operator == "MatMulNBits" else {}
            return [replace(node, attributes=node.attributes | exact)]
        if not (scales and self._constants[node.inputs[1]]) or not node.number("transB", 1):
            raise NotUnderstood(f"the weights of {node.name or node.operator} are computed")

        def read() -> Rounded:
            return packed_matrix(node, value).change(np.transpose)

        shape, name = (node.number("K"), node.number("N")), f"{node.inputs[1]}/restored"
        if name not in self._homes:
            self._add_weight(body, scales.dtype, name, bits, read, shape, [node.name])
        if not node.input(5):
            return [Node("MatMul", [node.inputs[0], name], node.outputs, name=node.name)]
        product = Node("MatMul", [node.inputs[0], name], [f"{node.outputs[0]}/product"])
        return [
            product,
            Node("Add", [*product.outputs, node.inputs[5]], node.outputs, name=node.name),
        ]

    def _packed_table(self, body: Body, node: Node) -> list[Node]:
        data, scales = self._constants[node.inputs[0]], self._constants[node.inputs[2]]
        if self._keeps_four_bits or not (data and scales):
            return [node]
        read = partial(packed_table, node, self._constants.value, data.dtype)
        bits = node.number("bits", 4) if data.dtype == "uint8" else bits_of(data.dtype)
        *rows, width = self._constants.value(node.inputs[0]).shape
        shape = *rows, width * (8 // bits if data.dtype == "uint8" else 1)
        name = f"{node.outputs[0]}/table"
        self._add_weight(body, scales.dtype, name, bits, read, shape, [node.name])
        axis = {"axis": node.number("gather_axis")}
        return [Node("Gather", [name, node.inputs[1]], node.outputs, axis, node.name)]

    def write(self, folder: Path, values: Values) -> tuple[Path, Places]:
        model, places = self._model, {}
        path = folder / model.path.name
        with path.with_name(f"{path.name}.data").open("wb") as stream:
            for weight in self.weights:
                body, dtype = self._homes[weight.name]
                placed = model.place(values(weight).astype(dtype, copy=False), stream)
                model.add(body, weight.name, placed)
                places[weight.name] = Path(stream.name).name, placed.offset, dtype
            model.save(path, stream)
        return path, places


def _all_nodes(body: Body) -> Iterator[Node]:
    for node in body.nodes:
        yield node
        for inner in node.bodies:
            yield from _all_nodes(inner)


def with_float_activations(path: Path, folder: Path) -> Path:
    """With the weights that it has. Rounded activations follow the tokens that share a call, so
    with them no decode equals its prefill."""
    return OnnxInFloat(path, keeps_four_bits=True).write(folder, lambda w: w.read().values)[0]
