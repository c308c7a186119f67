"""Recipes that onnxruntime computes with as they are stored, so that they save time and memory.

Each product's input is smoothed first: a channel with outliers is scaled down, and its weights up.
The weights are then rounded with error feedback.
"""

from collections.abc import Callable, Collection
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from edgeproof.storage.arrays import Arrays
from flows.toolchains.onnx.builder import GraphBuilder
from flows.toolchains.onnx.recipes import layers
from flows.toolchains.onnx.recipes.by_size import Moments, Recipe, Unsuited
from flows.toolchains.onnx.recipes.layers import Layer
from flows.toolchains.onnx.recipes.moments import PEAKS
from flows.toolchains.rounding.feedback import round_with_feedback

_CONTRIB = "com.microsoft"
_TABLE_BLOCK, _FEWEST_TABLE_ROWS = 32, 1024
# An input whose peak is more times its RMS than this gets a scale for each block, not one in all.
_TAME = 16.0


class _Product:
    """One matrix product, with its weight as [channel, input]."""

    def __init__(
        self,
        builder: GraphBuilder,
        node: ir.Node,
        layer: Layer,
        seen: Arrays,
        shared: dict[str, ir.Value],
    ) -> None:
        self._shared, self._input = shared, node.inputs[0].name  # products of one input share work
        self.builder, self.name, self.x = builder, node.name, node.inputs[0]
        self.weight = (
            builder.values[layer.weight].const_value.numpy().swapaxes(0, layer.channel_axis)
        )
        self.moments, self.crest = seen.get(self.x.name), np.inf
        if self.moments is not None and (peaks := seen[self.x.name + PEAKS]).max() > 0:
            gains = np.sqrt(np.maximum(peaks / peaks.max(), 1e-4)).astype(np.float32)
            if self._input not in shared:
                shared[self._input] = builder.add("Mul", self.x, builder.constant(1 / gains))
            self.x, self.weight = shared[self._input], self.weight * gains
            self.moments = self.moments / np.outer(gains, gains)
            self.crest = (peaks / gains).max() / np.sqrt(np.diag(self.moments).mean())

    def _rounded(self, steps: np.ndarray, top: int) -> np.ndarray:
        if self.moments is None:
            return np.rint(self.weight / steps)
        return round_with_feedback(self.weight, steps, (-top, top), self.moments)

    def per_tensor(self) -> ir.Value:
        """Weights keep to 7 bits, or sums saturate on x86 without VNNI."""
        builder, scales = self.builder, np.maximum(np.abs(self.weight).max(1) / 63, 1e-30)
        steps = self._rounded(np.broadcast_to(scales[:, None], self.weight.shape), 63)
        stored = (
            builder.constant(np.ascontiguousarray(steps.T), np.int8),
            builder.constant(scales, np.float32),
        )
        return builder.add(
            "DynamicQuantizeMatMul", self.x, *stored, name=self.name, domain=_CONTRIB
        )

    def in_blocks(self, bits: int, block: int, x: ir.Value | None = None) -> ir.Value:
        (rows, columns), top = self.weight.shape, (1 << bits - 1) - 1

        def blocks(values: np.ndarray) -> np.ndarray:
            return np.pad(values, ((0, 0), (0, -columns % block))).reshape(rows, -1, block)

        scales = np.maximum(np.abs(blocks(self.weight)).max(2) / top, 1e-30)
        steps = self._rounded(np.repeat(scales, block, 1)[:, :columns], top)
        packed = (blocks(steps) + top + 1).astype(np.uint8)
        if bits == 4:
            packed = packed[..., ::2] | packed[..., 1::2] << 4
        stored = self.builder.constant(packed), self.builder.constant(scales, np.float32)
        sizes: dict[str, Any] = {"K": columns, "N": rows, "bits": bits, "block_size": block}
        return self.builder.add(
            "MatMulNBits",
            x or self.x,
            *stored,
            name=self.name,
            domain=_CONTRIB,
            accuracy_level=4,
            **sizes,
        )

    def in_two_terms(self, block: int) -> ir.Value:
        """The kernel rounds its input to 8 bits in each block. Here it also multiplies what that
        rounding leaves, in the same call, which makes the input as good as exact."""
        add, columns = self.builder.add, self.weight.shape[1]
        if columns % block:
            return self.in_blocks(8, block)

        def sizes(*numbers: int) -> ir.Value:
            return self.builder.constant(numbers, np.int64)

        if (key := f"{self._input} in two terms") not in self._shared:
            blocks = add("Reshape", self.x, sizes(-1, block))
            peaks = add(
                "MaxPool",
                add("Reshape", add("Abs", blocks), sizes(-1, 1, block)),
                kernel_shape=[block],
            )
            least, top = (self.builder.constant(number, np.float32) for number in (1e-30, 127))
            step = add("Max", add("Div", add("Reshape", peaks, sizes(-1, 1)), top), least)
            rounded = add("Mul", add("Round", add("Div", blocks, step)), step)
            both = add("Concat", rounded, add("Sub", blocks, rounded), axis=0)
            self._shared[key] = add(
                "Reshape", both, add("Concat", sizes(2), add("Shape", self.x), axis=0)
            )
        terms = self.in_blocks(8, block, self._shared[key])
        first, second = (add("Gather", terms, self.builder.constant(n, np.int64)) for n in (0, 1))
        return add("Add", first, second)


def _table(builder: GraphBuilder, node: ir.Node, table: np.ndarray) -> ir.Value:
    """In 8 bits. Only the rows that are looked up are ever turned into floats."""
    block_of = np.arange(table.shape[1]) // _TABLE_BLOCK
    peaks = np.maximum.reduceat(np.abs(table), np.arange(0, table.shape[1], _TABLE_BLOCK), axis=1)
    scales = np.maximum(peaks / 127, 1e-30).astype(np.float32)
    steps = builder.constant(np.rint(table / scales[:, block_of]), np.int8)
    rows, row_scales = (
        builder.add("Gather", x, node.inputs[1]) for x in (steps, builder.constant(scales))
    )
    spread = builder.add("Gather", row_scales, builder.constant(block_of, np.int64), axis=-1)
    return builder.add("Mul", builder.cast(rows, np.float32), spread, name=node.name)


def _half_table(builder: GraphBuilder, node: ir.Node, table: np.ndarray) -> ir.Value:
    """For a table that must stay in float: fp16, where its values fit."""
    stored = builder.constant(table, np.float16 if np.abs(table).max() < 6e4 else np.float32)
    return builder.cast(builder.add("Gather", stored, node.inputs[1]), np.float32, node.name)


def _with_kernels(
    encode: Callable[[_Product], ir.Value],
    source: Path,
    target: Path,
    in_float: Collection[Layer],
    moments: Moments,
    half_tables: bool = False,
) -> None:
    builder, shared = GraphBuilder(layers.load(source)), dict[str, ir.Value]()
    builder.graph.opset_imports[_CONTRIB] = 1
    nodes, changes = {node.name: node for node in builder.graph}, []
    for layer in layers.find_layers(builder.model):
        weight = builder.values[layer.weight].const_value.numpy()
        node = nodes[layer.nodes[-1]]
        if not np.isfinite(weight).all():
            continue
        plain = all(node.attributes.get_float(name, 1.0) == 1 for name in ("alpha", "beta"))
        looked_up = (
            node.op_type == "Gather"
            and len(layer.nodes) == 1
            and not node.attributes.get_int("axis")
        )
        if layer not in in_float and layer.input and plain and node.op_type in ("MatMul", "Gemm"):
            made = encode(_Product(builder, node, layer, moments(), shared))
            changes.append(
                (node, builder.add("Add", made, node.inputs[2]) if any(node.inputs[2:]) else made)
            )
        elif looked_up and weight.ndim == 2 and len(weight) >= _FEWEST_TABLE_ROWS:
            changes.append(
                (
                    node,
                    (_half_table if half_tables or layer in in_float else _table)(
                        builder, node, weight
                    ),
                )
            )
    if not changes:
        raise Unsuited("the graph has no matrix product with a weight")
    for node, made in changes:
        old = node.outputs[0]
        made.name, made.type, made.shape, old.name = (
            old.name,
            old.type,
            old.shape,
            f"{old.name}/float",
        )
        old.replace_all_uses_with(made, replace_graph_outputs=True)
    builder.save(target)


def _mixed(product: _Product) -> ir.Value:
    return product.per_tensor() if product.crest <= _TAME else product.in_blocks(8, 128)


def _in_blocks(bits: int, block: int) -> Recipe:
    return partial(_with_kernels, lambda product: product.in_blocks(bits, block))


# For each precision, from the fastest to the most exact.
KERNELS: dict[str, dict[str, Recipe]] = {
    "int8": {
        "smooth": partial(_with_kernels, _Product.per_tensor),
        "mixed": partial(_with_kernels, _mixed),
        "nbits8-128": _in_blocks(8, 128),
        "nbits8-32": _in_blocks(8, 32),
        "nbits8-16": _in_blocks(8, 16),
        "nbits8-exact": partial(_with_kernels, lambda p: p.in_two_terms(16), half_tables=True),
    },
    "int4": {"nbits4-128": _in_blocks(4, 128), "nbits4-32": _in_blocks(4, 32)},
}
