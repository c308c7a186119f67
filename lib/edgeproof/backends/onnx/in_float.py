"""An ONNX graph in which no activation is rounded, and whose weights are floats."""

import math
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from edgeproof.backends.onnx.editing import CODES, Node, OnnxFile, bits_of, typed
from edgeproof.backends.onnx.exact_forms import make_exact
from edgeproof.backends.onnx.lowering import MOVES, Grid, Lowered
from edgeproof.backends.onnx.widening import widen
from edgeproof.graphs.copies import Operation
from edgeproof.graphs.quantized import (
    Places,
    Quantized,
    Quantizer,
    Reading,
    Rounded,
    Values,
    as_stored,
    has_only_powers_of_two,
)
from edgeproof.graphs.settings import SETTING, SWITCHES, Setting, clamp_settings

# ONNX Runtime would itself turn a DequantizeLinear and a MatMul into a MatMulNBits that rounds.
SESSION_CONFIG = {"session.qdq_matmulnbits_accuracy_level": "1"}
# An NPU that only shifts multiplies by a fixed-point number in these, and its quantizer shows that.
_END_IN_A_FIXED_FACTOR = ("AveragePool", "GlobalAveragePool", "HardSigmoid", "ReduceMean")
_FIXED_FACTORS_WITHIN, _FIXED_POINT_STEP, _LEAKY_SLOPE_STEP = 0.025, 2.0**-16, 2.0**-8


class OnnxInFloat:
    def __init__(
        self,
        path: Path,
        reading: Reading | None = None,
        fp32_weights: Collection[str] = (),
        keeps_narrow_weights: bool = False,
    ) -> None:
        """With `keeps_narrow_weights`, those of 16 and of 4 bits stay so, to save memory."""
        self._model = model = OnnxFile(path)
        if not keeps_narrow_weights:
            widen(model)
        self._lowered = lowered = Lowered(model, keeps_four_bits=keeps_narrow_weights)
        self.metadata, self.weights = model.metadata, lowered.weights
        self.replaced = make_exact(model, reading or Reading())
        self.settings: list[Setting] = []
        self.quantizers = list(self._static_quantizers())
        self._has_switches = False
        model.body.prune()
        self._take_float_weights(model.widened | dict.fromkeys(fp32_weights, "float32"))

    def _static_quantizers(self) -> Iterator[Quantizer]:
        for name, node in self._lowered.quantizers.items():
            if (grid := self._lowered.grids[name]) and grid.is_one_range:
                is_stored_so = self._lowered.origins[name].operator == "QuantizeLinear"
                yield Quantizer(name, node.inputs[0] if is_stored_so else name, *grid.ends)

    def _take_float_weights(self, types: dict[str, str]) -> None:
        model, users = self._model, dict[str, list[str]]()
        for node in model.body.walk():
            for name in types.keys() & node.inputs:
                users.setdefault(name, []).append(node.name)
        bodies = [model.body, *(body for node in model.body.walk() for body in node.bodies)]
        homes = {name: body for body in bodies for name in body.stored}
        for name, body in homes.items():
            if name in users and name not in self._lowered.homes and all(model.describe(name)[1]):
                dtype, shape = types[name], model.describe(name)[1]
                read = partial(_floats, model.reader_of(name), dtype)
                nodes = list(filter(None, users[name]))
                self.weights.append(Quantized(name, shape, bits_of(dtype), read, nodes, True))
                self._lowered.homes[name] = body, "float32"

    def operations(self) -> list[Operation]:
        nodes = self._model.body.walk()
        return [
            Operation(node.operator, list(node.reads), node.outputs)
            for node in nodes
            if node.operator not in ("Shape", "Size")
        ]

    def add_switches(self) -> None:
        self._model.body.inputs[SWITCHES] = typed(SWITCHES, "bool")
        self._has_switches = True

    def write(self, folder: Path, values: Values) -> tuple[Path, Places]:
        if has_only_powers_of_two(self.quantizers):
            self._open_fixed_point_numbers()
        self._open_lone_numbers(values)
        numbered = {quantizer.tensor: n for n, quantizer in enumerate(self.quantizers)}

        def in_place_of(node: Node) -> list[Node] | None:
            number = numbered.get(node.outputs[0])
            return None if number is None else self._in_place_of_a_quantizer(node, number)

        self._model.body.rewrite(in_place_of)
        return self._lowered.write(folder, values)

    def _input_for(self, setting: Setting) -> str:
        if setting not in self.settings:
            self.settings.append(setting)
            self._model.number(setting.name, setting.start)
            self._model.body.inputs[setting.name] = typed(setting.name, "float32")
        return setting.name

    def _in_place_of_a_quantizer(self, node: Node, number: int) -> list[Node]:
        quantizer, name, x = self.quantizers[number], node.outputs[0], node.inputs[0]
        grid, nodes = self._lowered.grids[name], []
        assert grid
        bounds = clamp_settings(name, quantizer.step, quantizer.low, quantizer.high)
        if self._is_clamped_before(x, grid):
            bounds = bounds[0].left_off(), bounds[1].left_off()
        for operator, setting in zip(("Max", "Min"), bounds, strict=True):
            if setting.others:
                bound, to = f"{name}/{operator}/bound", {"to": CODES[grid.scale.dtype.name]}
                nodes.append(Node("Cast", [self._input_for(setting)], [bound], to))
                nodes.append(Node(operator, [x, bound], [x := f"{name}/{operator}"]))
        if not self._has_switches:
            return [*nodes, replace(node, inputs=[x])]
        place = self._model.number(f"{name}/switch", number, np.int64)
        return [
            *nodes,
            *rounding_nodes(self._lowered, name, x, f"{name}/rounded"),
            Node("Gather", [SWITCHES, place], [f"{name}/on"]),
            Node("Where", [f"{name}/on", f"{name}/rounded", x], [name], name=node.name),
        ]

    def _is_clamped_before(self, name: str, grid: Grid) -> bool:
        """Whether its values were only moved since ranges that start where this one does. Clamps in
        a row could not be tried one by one."""
        if before := self._lowered.grids.get(name):
            return before.is_one_range and before.ends[1] == grid.ends[1]
        maker = self._lowered.makers.get(name)
        if not maker or maker.operator not in (*MOVES, "DequantizeLinear"):
            return False
        sources = maker.inputs if maker.operator == "Concat" else maker.inputs[:1]
        return all(self._is_clamped_before(source, grid) for source in sources)

    def _open_lone_numbers(self, values: Values) -> None:
        """Each that was rounded may be anything within its step. Equal ones stay equal."""
        for weight in [weight for weight in self.weights if math.prod(weight.shape) == 1]:
            stored = weight.read()
            value, step = stored.values.item(), stored.steps.item()
            body, dtype = self._lowered.homes[weight.name]
            if not step or dtype != "float32":
                continue
            start, interval = values(weight).item(), [value - step / 2, value + step / 2]
            setting = Setting(f"{SETTING}{value!r}:{step!r}:{start!r}", start, interval=interval)
            zeros = self._model.number(f"{weight.name}/zeros", np.zeros(weight.shape))
            body.nodes.insert(0, Node("Add", [zeros, self._input_for(setting)], [weight.name]))
            body.stored = [name for name in body.stored if name != weight.name]
            body.inputs.pop(weight.name, None)
            self.weights.remove(weight)

    def _open_fixed_point_numbers(self) -> None:
        """Of a graph whose steps are all powers of two."""
        model, origins = self._model, self._lowered.origins

        def opened(node: Node) -> list[Node] | None:
            if node.operator == "LeakyRelu":
                return self._with_open_slope(node)
            source, stored = origins.get(node.input(0)), node.input(1)
            may_be_one = source and source.operator in _END_IN_A_FIXED_FACTOR
            if node.operator != "Mul" or not may_be_one or stored not in model.tensors:
                return None
            if not _is_a_fixed_factor(factor := model.read(stored)):
                return None
            setting = Setting(f"{SETTING}factor:{factor.item()!r}", 1.0, [factor.item()])
            return [replace(node, inputs=[node.inputs[0], self._input_for(setting)])]

        model.body.rewrite(opened)

    def _with_open_slope(self, node: Node) -> list[Node] | None:
        slope, half = node.real("alpha", 0.01), _LEAKY_SLOPE_STEP / 2
        if slope % _LEAKY_SLOPE_STEP:
            return None
        interval = [slope - half, slope + half]
        setting = Setting(f"{SETTING}slope:{slope!r}", round(slope, 2), interval=interval)
        inputs = [node.inputs[0], self._input_for(setting)]
        return [Node("PRelu", inputs, node.outputs, name=node.name)]


def _is_a_fixed_factor(values: np.ndarray) -> bool:
    if values.size != 1 or values.dtype.kind != "f":
        return False
    return abs(values.item() - 1) < _FIXED_FACTORS_WITHIN and not values.item() % _FIXED_POINT_STEP


def _floats(read: Callable[[], np.ndarray], dtype: str) -> Rounded:
    return Rounded.of_floats(read(), dtype)


def rounding_nodes(lowered: Lowered, tensor: str, source: str, target: str) -> list[Node]:
    """That round `source` as the quantizer of that tensor did, and give it as floats again."""
    quantizer, grid, model = lowered.quantizers[tensor], lowered.grids[tensor], lowered.model
    assert grid
    if not grid.is_one_range:
        layout = {k: v for k, v in quantizer.attributes.items() if k in ("axis", "block_size")}
        levels, given = f"{target}/levels", quantizer.inputs[1:]
        return [
            replace(quantizer, inputs=[source, *given], outputs=[levels], name=""),
            Node("DequantizeLinear", [levels, *given], [target], layout, domain=quantizer.domain),
        ]
    step, low, high = (model.number(f"{target}/end{n}", x) for n, x in enumerate(grid.ends))
    half = model.number("edgeproof:half", 0.5)
    chain = [("Max", low), ("Min", high), ("Div", step), ("Add", half), ("Floor",), ("Mul", step)]
    names = [source, *(f"{target}/{operator}" for operator, *_ in chain[:-1]), target]
    return [
        Node(operator, [names[n], *others], [names[n + 1]])
        for n, (operator, *others) in enumerate(chain)
    ]


def with_float_activations(path: Path, folder: Path) -> Path:
    """With the weights that it has. Rounded activations follow the tokens that share a call, so
    with them no decode equals its prefill."""
    return OnnxInFloat(path, keeps_narrow_weights=True).write(folder, as_stored)[0]
