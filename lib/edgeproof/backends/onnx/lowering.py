"""Our reading of an ONNX graph: each quantized operator in float, and each weight apart."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from edgeproof.backends.onnx.editing import CODES, Body, Node, OnnxFile, bits_of, typed
from edgeproof.backends.onnx.integer_operators import Expander
from edgeproof.backends.onnx.reading import TYPES, read_onnx
from edgeproof.backends.onnx.weights import Constants, level_range, packed_matrix, packed_table
from edgeproof.graphs.kv_cache import INTEGER_TYPES, cache_tensors
from edgeproof.graphs.quantized import NotUnderstood, Places, Quantized, Rounded, Values

# These take quantized tensors as they are.
MOVES = {
    "Concat", "DepthToSpace", "Expand", "Flatten", "Gather", "Identity", "MaxPool", "Pad",
    "Reshape", "Resize", "ScatterElements", "ScatterND", "Slice", "SpaceToDepth", "Split",
    "Squeeze", "TensorScatter", "Tile", "Transpose", "Unsqueeze",
}  # fmt: skip
_OF_A_QUANTIZED_CACHE = ("k_quant_type", "v_quant_type", "kv_cache_bit_width")


@dataclass(frozen=True)
class Grid:
    """To which an activation was rounded."""

    scale: np.ndarray
    zero: np.ndarray
    dtype: str

    @property
    def is_one_range(self) -> bool:
        return self.scale.size == 1 and "int" in self.dtype

    @property
    def ends(self) -> tuple[float, float, float]:
        """Of one range: its step, its lowest value and its highest."""
        step, zero = abs(self.scale.item()), self.zero.item()
        low, high = sorted((level - zero) * self.scale.item() for level in level_range(self.dtype))
        return step, low, high


class Lowered:
    def __init__(self, model: OnnxFile, keeps_four_bits: bool = False) -> None:
        """With `keeps_four_bits`, such weights stay as they are stored, and take no more memory."""
        self.model, self._keeps_four_bits = model, keeps_four_bits
        self.weights: list[Quantized] = []
        self.homes: dict[str, tuple[Body, str]] = {}  # of each weight: its graph, and its type
        self.grids: dict[str, Grid | None] = {}  # of what were integers; None for a dynamic range
        self.quantizers: dict[str, Node] = {}  # by their outputs; an Identity stands for each
        self.origins: dict[str, Node] = {}  # of each tensor: the stored node that it comes from
        self._constants = Constants(model)
        self.makers: dict[str, Node] = {}
        self._readers: dict[str, list[Node]] = defaultdict(list)
        for node in model.body.walk():
            self.makers |= dict.fromkeys(node.outputs, node)
            for name in node.inputs:
                self._readers[name].append(node)
        self._rebuilt: dict[str, tuple[Body, Node]] = {}
        carried = self._widen_cache()
        self._lower(model.body)
        if stray := [n for n in model.body.outputs if n in self.grids and n not in carried]:
            raise NotUnderstood(f"its output {stray[0]} is quantized")

    def _widen_cache(self) -> list[str]:
        """A quantized cache becomes float. Returns the outputs that give one."""
        body, widened = self.model.body, list[str]()
        if not cache_tensors(body.inputs):
            return widened
        outputs, graph = cache_tensors(body.outputs), read_onnx(self.model.path)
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
                self.grids[past] = self._grid(maker)
            else:
                for name in _OF_A_QUANTIZED_CACHE:
                    maker.attributes.pop(name, None)
                maker.inputs[12:14] = ["", ""]
        return widened

    def _cache_writer(self, name: str) -> Node | None:
        node = self.makers.get(name)
        if not node or node.operator in ("QuantizeLinear", "GroupQueryAttention"):
            return node
        sources = node.inputs if node.operator in MOVES else ()
        return next(filter(None, map(self._cache_writer, sources)), None)

    def _lower(self, body: Body) -> None:
        original, body.nodes = body.nodes, []
        expander = Expander(
            self._constants,
            self.makers,
            self._readers,
            self.grids,
            partial(self.model.add, body),
        )
        for stored in original:
            for node in expander.expand(stored):
                self.makers |= dict.fromkeys(node.outputs, node)
                self.origins |= dict.fromkeys(node.outputs, stored)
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
        if node.operator in MOVES and node.inputs[0] in self.grids:
            self._move(body, node, self.grids[node.inputs[0]])
        body.nodes.append(node)

    def _move(self, body: Body, node: Node, grid: Grid | None) -> None:
        self.grids |= dict.fromkeys(node.outputs, grid)
        if not grid:
            return
        for other in filter(None, map(self.grids.get, node.inputs[1:])):
            if not (
                np.allclose(other.scale, grid.scale, 1e-5, 0) and np.all(other.zero == grid.zero)
            ):
                cause = f"{node.name or node.operator} joins integers that have different scales"
                raise NotUnderstood(cause, "give them one scale and zero point")
        if node.operator == "Pad" and self._constants[node.input(2)] and grid.scale.size == 1:
            real = (self._constants.value(node.inputs[2]) - grid.zero) * grid.scale
            fill = f"{node.outputs[0]}/fill"
            node.inputs[2] = self.model.number(fill, real.item(), grid.scale.dtype)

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
        self.homes[name] = body, dtype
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
        known = self._constants[node.input(2)]
        dtype = known.dtype if known else TYPES[node.number("output_dtype") or CODES["uint8"]]
        return Grid(self._constants.value(node.inputs[1]), np.asarray(zero, np.float64), dtype)

    def _dynamic_quantizer(self, body: Body, node: Node) -> list[Node]:
        """Its integers become its input itself, with a scale of 1 and a zero point of 0."""
        self.grids[node.outputs[0]], self.quantizers[node.outputs[0]] = None, node
        one, zero = (self.model.number(f"edgeproof:{value}", value) for value in (1, 0))
        sources = zip((node.inputs[0], one, zero), node.outputs, strict=False)
        return [Node("Identity", [source], [name]) for source, name in sources if name]

    def _quantizer(self, body: Body, node: Node) -> list[Node]:
        self.grids[node.outputs[0]], self.quantizers[node.outputs[0]] = self._grid(node), node
        return [Node("Identity", node.inputs[:1], node.outputs[:1], name=node.name)]

    def _dequantizer(self, body: Body, node: Node) -> list[Node]:
        """With another scale or zero point than its quantizer's, it changes the values: a fault."""
        (name,), plain = node.outputs, replace(node, operator="Identity", attributes={}, domain="")
        if node.inputs[0] not in self.grids:
            return [node]
        plain.inputs, before = node.inputs[:1], self.grids[node.inputs[0]]
        if not before:
            return [Node("Mul", node.inputs[:2], node.outputs, name=node.name)]
        after = self._grid(node)
        gain, shift = after.scale / before.scale, (before.zero - after.zero) * after.scale
        if (gain == 1).all() and not shift.any():
            return [plain]
        terms = [
            self.model.number(f"{name}/{n}", x.flat[np.abs(x - 1 + n).argmax()], after.scale.dtype)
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

        # Two nodes may read the same integers with other scales.
        shape, name = (
            (node.number("K"), node.number("N")),
            "/".join([*node.inputs[1:5], "restored"]),
        )
        if name not in self.homes:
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
        model, places = self.model, {}
        path = folder / model.path.name
        model.body.prune()
        needed = {name for node in model.body.nodes for name in node.reads} | set(
            model.body.outputs
        )
        with path.with_name(f"{path.name}.data").open("wb") as stream:
            for weight in (weight for weight in self.weights if weight.name in needed):
                body, dtype = self.homes[weight.name]
                placed = model.place(np.asarray(values(weight), dtype), stream)
                model.add(body, weight.name, placed)
                places[weight.name] = Path(stream.name).name, placed.offset, dtype
            model.save(path, stream)
        return path, places
