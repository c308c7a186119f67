"""A LiteRT graph as objects that can be edited, and whose buffers stay in their files."""

import copy
from collections.abc import Collection, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from edgeproof.backends.litert import writing
from edgeproof.backends.litert.writing import Bulk
from edgeproof.graphs import Graph

_SMALL_BYTES = 1024
_LAST_OLD_CODE = 127  # that the first of an operator's two codes can hold


def numbered(index: int) -> str:
    """Tensors' own names need not be unique."""
    return f"t{index}"


class TfliteEditor:
    """The model as objects, with its buffers still in their files."""

    def __init__(self, graph: Graph) -> None:
        self.graph, self.schema = graph, writing.schema()
        data = np.memmap(graph.path, np.uint8, mode="r")
        own = data[graph.section.start : graph.section.stop] if graph.section else data
        self.model = model = writing.unpack(own)[0]
        self._added_codes: dict[str, int] = {}
        placed = {}
        for buffer in model.externalBuffers or ():
            name = model.externalBufferGroups[buffer.group].name.decode()
            whole = np.memmap(graph.path.parent / name, np.uint8, mode="r")
            placed[buffer.id] = self.add_buffer(whole[buffer.offset :][: buffer.length])
        for tensor in (t for subgraph in model.subgraphs for t in subgraph.tensors):
            if tensor.externalBuffer:
                tensor.buffer, tensor.externalBuffer = placed[tensor.externalBuffer], 0
        model.externalBuffers = model.externalBufferGroups = None

    def add_buffer(self, data: np.ndarray | None = None) -> int:
        self.model.buffers.append(self.schema.BufferT(data=data))
        return len(self.model.buffers) - 1

    def data_of(self, tensor: Any) -> np.ndarray | None:
        data = self.model.buffers[tensor.buffer].data
        return data if data is not None and len(data) else None

    def code_of(self, operator: Any) -> int:
        code = self.model.operatorCodes[operator.opcodeIndex]
        return int(max(code.builtinCode, code.deprecatedBuiltinCode))

    def name_of(self, operator: Any) -> str:
        return self._operator_names[self.code_of(operator)]

    @cached_property
    def _operator_names(self) -> dict[int, str]:
        return {code: name for name, code in vars(self.schema.BuiltinOperator).items()}

    @cached_property
    def signature(self) -> Any:
        """The one that is checked; or None, if the graph has none."""
        signatures = self.model.signatureDefs or ()
        return next(
            (s for s in signatures if s.signatureKey.decode() == self.graph.signature), None
        )

    @property
    def subgraph(self) -> Any:
        return self.model.subgraphs[self.signature.subgraphIndex if self.signature else 0]

    def set_ends(self, side: str, indices: Sequence[int]) -> None:
        """Make those tensors the `inputs` or the `outputs`, each named as `numbered` names it."""
        setattr(self.subgraph, side, list(indices))
        for index in indices:
            self.subgraph.tensors[index].name = numbered(index).encode()
        if self.signature:
            ends = [self.schema.TensorMapT(name=numbered(n), tensorIndex=n) for n in indices]
            setattr(self.signature, side, ends)

    def operators_on_floats(self) -> list[str]:
        types = vars(self.schema.TensorType)
        floats = {code for name, code in types.items() if "FLOAT" in name}
        found = (
            self.name_of(operator)
            for subgraph in self.model.subgraphs
            for operator in subgraph.operators
            if any(
                n >= 0 and subgraph.tensors[n].type in floats
                for n in (*operator.inputs, *operator.outputs)
            )
        )
        return list(dict.fromkeys(found))

    def keep_only(self, needed: Collection[int]) -> None:
        """Drop the other signatures, and the values of all other tensors of this one."""
        others = (s for s in self.model.signatureDefs or () if s is not self.signature)
        for subgraph in (self.model.subgraphs[other.subgraphIndex] for other in others):
            subgraph.tensors, subgraph.operators, subgraph.inputs, subgraph.outputs = [], [], [], []
        self.model.signatureDefs = [self.signature] if self.signature else None
        for index, tensor in enumerate(self.subgraph.tensors):
            tensor.buffer = tensor.buffer if index in needed else 0

    def add_tensor(self, subgraph: Any, like: Any, **changes: Any) -> int:
        """With the shape of `like`, and no values."""
        tensor = copy.copy(like)
        vars(tensor).update(
            {"buffer": 0, "name": b"edgeproof:%d" % len(subgraph.tensors)} | changes
        )
        subgraph.tensors.append(tensor)
        return len(subgraph.tensors) - 1

    def add_number(self, subgraph: Any, value: float, dtype: str = "float32") -> int:
        stored = np.array([value], dtype).view(np.uint8)
        kind = getattr(self.schema.TensorType, dtype.upper())
        like = self.schema.TensorT(shape=[], type=kind)
        return self.add_tensor(subgraph, like, buffer=self.add_buffer(stored))

    def operator_code(self, name: str) -> Any:
        code = getattr(self.schema.BuiltinOperator, name)
        return self.schema.OperatorCodeT(min(code, _LAST_OLD_CODE), builtinCode=code)

    def new_operator(self, name: str, inputs: Sequence[int], outputs: Sequence[int]) -> Any:
        schema, codes = self.schema, self.model.operatorCodes
        if name not in self._added_codes:
            self._added_codes[name] = len(codes)
            codes.append(self.operator_code(name))
        made = schema.OperatorT(self._added_codes[name], list(inputs), list(outputs))
        if name in ("ADD", "GATHER", "MUL"):
            options = f"{name.title()}Options"
            made.builtinOptionsType = getattr(schema.BuiltinOptions, options)
            made.builtinOptions = getattr(schema, f"{options}T")()
        return made

    def save(self, folder: Path, filled: dict[int, Bulk]) -> tuple[Path, dict[int, int]]:
        """Also returns the offset of each large buffer."""
        model = self.model
        used = {tensor.buffer for subgraph in model.subgraphs for tensor in subgraph.tensors}
        bulk = {index: content for index, content in filled.items() if index in used}
        used |= {entry.buffer for entry in model.metadata or ()}
        buffers = list(model.buffers)
        for index, buffer in enumerate(buffers):
            if index not in used:
                model.buffers[index] = self.schema.BufferT()
            elif buffer.data is not None and len(buffer.data) > _SMALL_BYTES:
                bulk[index] = Bulk(len(buffer.data), partial(lambda data, _: [data], buffer.data))
        path = folder / f"{self.graph.path.stem}.tflite"
        with path.open("wb") as stream:
            offsets = writing.write(model, bulk, stream)
        model.buffers = buffers
        return path, offsets
