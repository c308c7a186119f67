"""Put tuned weights into an fp32 LiteRT graph, in the forms that ai-edge-quantizer writes."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from edgeproof.backends.litert.editing import TfliteEditor
from edgeproof.backends.registry import read_graph
from edgeproof.proof.restoring import TUNED, tuning_note
from flows.toolchains.rounding import grids
from flows.toolchains.rounding.grids import Rounded, Storage
from flows.toolchains.rounding.tuning import Tuned

STORAGE = Storage(zero_points=False, wide_block=None)


def write(source: Path, folder: Path, tuned: Tuned, originals: Sequence[Path]) -> Path:
    editor = _Editor(read_graph(source, "decode"))
    editor.quantize(tuned)
    note = tuning_note(read_graph(editor.save(folder, {})[0], "decode"), originals)
    entry = editor.schema.MetadataT(
        TUNED, editor.add_buffer(np.frombuffer(note.encode(), np.uint8))
    )
    editor.model.metadata = [*(editor.model.metadata or ()), entry]
    return editor.save(folder, {})[0]


class _Editor(TfliteEditor):
    def quantize(self, tuned: Tuned) -> None:
        kinds = self.schema.BuiltinOperator
        bits = {kinds.FULLY_CONNECTED: 4, kinds.EMBEDDING_LOOKUP: 8}
        pieces: dict[int, Rounded] = {}  # by buffer: signatures share their weights
        self._buffers: dict[int, tuple[int, int]] = {}
        for subgraph in self.model.subgraphs:
            for operator in (op for op in subgraph.operators if self.code_of(op) in bits):
                tensor = subgraph.tensors[operator.inputs[1]]
                data = self.data_of(tensor)
                if data is None or tensor.type != self.schema.TensorType.FLOAT32:
                    continue
                if tensor.buffer not in pieces:
                    weight = np.asarray(data).view(np.float32).reshape(tensor.shape)
                    if not grids.suits(weight):
                        continue
                    found = list(tuned.pieces(weight, bits[self.code_of(operator)]))
                    pieces[tensor.buffer] = _joined(found, tuned.storage)
                self._store(subgraph, tensor, pieces[tensor.buffer])

    def _store(self, subgraph: Any, tensor: Any, rounded: Rounded) -> None:
        kinds, signed = self.schema, (rounded.levels - rounded.zeros[0, 0]).ravel()
        if id(rounded) not in self._buffers:
            levels = signed[::2] & 15 | signed[1::2] << 4 if rounded.bits == 4 else signed
            scales = rounded.scales.astype(np.float16).ravel().view(np.uint8)
            self._buffers[id(rounded)] = self.add_buffer(levels), self.add_buffer(scales)
        tensor.buffer, scales_buffer = self._buffers[id(rounded)]
        tensor.quantization = grid = kinds.QuantizationParametersT()
        if rounded.bits == 8:
            tensor.type = kinds.TensorType.INT8
            grid.scale, grid.zeroPoint = (
                rounded.scales[:, 0],
                np.zeros(len(rounded.scales), np.int64),
            )
            return
        tensor.type = kinds.TensorType.INT4
        grid.detailsType = kinds.QuantizationDetails.BlockwiseQuantization
        grid.details = kinds.BlockwiseQuantizationT(len(subgraph.tensors), -1, rounded.block)
        half, name = kinds.TensorType.FLOAT16, tensor.name + b"_scales"
        subgraph.tensors.append(
            kinds.TensorT(list(rounded.scales.shape), half, scales_buffer, name)
        )


def _joined(pieces: list[Rounded], storage: Storage) -> Rounded:
    """One tensor has one width, so a fused one with any piece in 8 bits gets 8."""
    if len(pieces) == 1:
        return pieces[0]
    if any(piece.bits == 8 for piece in pieces):
        return grids.rounded(np.concatenate([piece.values() for piece in pieces]), 8, storage)
    parts = ([getattr(piece, part) for piece in pieces] for part in ("levels", "scales", "zeros"))
    levels, scales, zeros = map(np.concatenate, parts)
    return Rounded(levels, scales, zeros, 4)
