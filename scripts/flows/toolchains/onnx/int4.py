"""Put tuned weights into the fp32 graph of onnxruntime-genai's builder."""

from collections.abc import Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np

from edgeproof.errors import require
from flows.toolchains.rounding import grids
from flows.toolchains.rounding.grids import Rounded, Storage
from flows.toolchains.rounding.tuning import Tuned

STORAGE = Storage(zero_points=True, wide_block=64)
_CONTRIB = "com.microsoft"


def write(source: Path, target: Path, tuned: Tuned) -> None:
    ir = require("onnx_ir", "onnx-decode")
    from flows.toolchains.onnx.builder import GraphBuilder

    builder = GraphBuilder(model := ir.load(source))
    builder.graph.opset_imports[_CONTRIB] = 1
    writer = _Writer(builder)
    for node in list(builder.graph):
        is_product = node.op_type == "MatMul"
        if not is_product and (node.op_type != "Gather" or node.attributes.get_int("axis")):
            continue
        weight = _stored(node.inputs[is_product])
        if weight is None or not grids.suits(weight := weight.T if is_product else weight):
            continue
        pieces = list(tuned.pieces(weight, 4 if is_product else 8))
        made = writer.product(node, pieces) if is_product else writer.table(node, pieces[0])
        old = node.outputs[0]
        made.name, made.type, made.shape = old.name, old.type, old.shape
        old.name = f"{old.name}/float"
        old.replace_all_uses_with(made, replace_graph_outputs=True)
    builder.tidy()
    ir.save(model, target, external_data=f"{target.name}.data")


def _stored(value: Any) -> np.ndarray | None:
    """A tied head is the table, transposed."""
    maker = value.producer()
    if maker and maker.op_type == "Transpose" and (inner := _stored(maker.inputs[0])) is not None:
        return inner.T
    known = value.const_value
    return known.numpy() if known is not None and known.dtype.name == "FLOAT" else None


def _packed(levels: np.ndarray) -> np.ndarray:
    """Two of 4 bits to a byte, along the last axis."""
    even = np.concatenate([levels, levels[..., : levels.shape[-1] % 2]], -1)
    return np.asarray(even[..., ::2] | even[..., 1::2] << 4)


class _Writer:
    def __init__(self, builder: Any) -> None:
        self._builder, self._shared = builder, dict[int, tuple[Rounded, list[Any]]]()

    def _tensors(self, pieces: Sequence[Rounded], name: str) -> list[Any]:
        """The levels, the scales and any zero points. A tied table is stored once."""
        builder, first = self._builder, pieces[0]
        if len(pieces) == 1 and id(first) in self._shared:
            return self._shared[id(first)][1]
        levels, scales, zeros = (
            np.concatenate([getattr(piece, part) for piece in pieces])
            for part in ("levels", "scales", "zeros")
        )
        levels, half = (
            levels.reshape(*scales.shape, -1),
            require("ml_dtypes", "onnx-decode").bfloat16,
        )
        tensors = [
            builder.constant(_packed(levels) if first.bits == 4 else levels, name=f"{name}/levels"),
            builder.cast(builder.constant(scales, half, f"{name}/scales"), np.float32),
        ]
        tensors += (
            [builder.constant(_packed(zeros), name=f"{name}/zeros")] if first.bits == 4 else []
        )
        self._shared[id(first)] = first, tensors
        return tensors

    def product(self, node: Any, pieces: Sequence[Rounded]) -> Any:
        """Fused matrices of one width stay one product."""
        made: list[Any] = []
        for (bits, block), alike in groupby(pieces, lambda piece: (piece.bits, piece.block)):
            group, name = list(alike), f"{node.name}/{len(made)}"
            rows, columns = sum(len(piece.levels) for piece in group), group[0].levels.shape[1]
            sizes = {
                "K": columns,
                "N": rows,
                "bits": bits,
                "block_size": block,
                "accuracy_level": 4,
            }
            given = node.inputs[0], *self._tensors(group, name)
            made.append(
                self._builder.add("MatMulNBits", *given, name=name, domain=_CONTRIB, **sizes)
            )
        return self._builder.add("Concat", *made, axis=-1) if made[1:] else made[0]

    def table(self, node: Any, rounded: Rounded) -> Any:
        builder, name = self._builder, f"{node.name}/0"
        levels, scales = self._tensors([rounded], name)
        rows = builder.add("Reshape", levels, builder.constant(rounded.levels.shape, np.int64))
        sizes = {"bits": 8, "block_size": rounded.block, "gather_axis": 0, "quantize_axis": 1}
        given = rows, node.inputs[1], scales
        return builder.add("GatherBlockQuantized", *given, name=name, domain=_CONTRIB, **sizes)
