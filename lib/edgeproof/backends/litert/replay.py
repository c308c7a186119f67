"""Run a LiteRT graph with the tensors of its quantized operators exposed, and our reading of each
operator on the inputs that the runtime gave it. This runs inside the runner's child."""

import math
import shutil
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from edgeproof.backends.litert.editing import TfliteEditor, numbered
from edgeproof.backends.litert.exposing import varying_operators
from edgeproof.backends.litert.in_float import TfliteInFloat, is_scaled, scale_and_zero
from edgeproof.backends.litert.reading import read_tflite
from edgeproof.backends.processors import CPU_PROVIDER
from edgeproof.backends.protocol import LoadedGraph
from edgeproof.graphs import Graph
from edgeproof.graphs.graph import shortened
from edgeproof.graphs.quantized import as_stored, overflows
from edgeproof.graphs.replayed import Replayed, as_output, compare_floats, compare_levels
from edgeproof.storage.arrays import Arrays

_PRODUCTS = ("BATCH_MATMUL", "CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED", "TRANSPOSE_CONV")
# The operators of one kind that take floats differ only in their weights. So beyond this many
# values, only the first of each kind is replayed.
_MOST_FLOATS_EXPOSED = 1 << 25


class LiteRTReplay:
    def __init__(self, graph: Graph, load: Callable[[Graph], LoadedGraph], step_too: bool) -> None:
        """With `step_too`, it is the prefill of a decoder whose step is replayed as well."""
        self._graph, self._load, self._folder = graph, load, Path(tempfile.mkdtemp())
        self._stored = stored = TfliteEditor(graph)
        self._operators = list(self._chosen(self._weights_of_the_step() if step_too else set()))
        self._results = [n for operator in self._operators for n in operator.outputs]
        self._varying = {*stored.subgraph.inputs}
        self._varying.update(*(op.outputs for op in varying_operators(stored.subgraph)))
        self.facts: dict[str, Any] = {"provider": CPU_PROVIDER}

    def _weights_of_the_step(self) -> set[int]:
        """Their buffers. If there are several such signatures, those that all of them share."""
        model = self._stored.model
        steps = (s for s in model.signatureDefs if s.signatureKey.startswith(b"decode"))
        return set.intersection(
            *({tensor.buffer for tensor in model.subgraphs[s.subgraphIndex].tensors} for s in steps)
        )

    def _chosen(self, replayed_weights: set[int]) -> Iterator[Any]:
        stored, tensors = self._stored, self._stored.subgraph.tensors
        kinds, exposed = set(), 0
        for operator in self._quantized_operators():
            ends = [tensors[n] for n in (*operator.inputs, *operator.outputs) if n >= 0]
            floats = (t for t in ends if not is_scaled(t) and stored.data_of(t) is None)
            count = sum(math.prod(map(int, () if t.shape is None else t.shape)) for t in floats)
            kind = operator.opcodeIndex, *((t.type, str(t.shape)) for t in ends)
            is_static = any(is_scaled(tensors[n]) for n in operator.outputs)
            weights = {t.buffer for t in ends if is_scaled(t) and stored.data_of(t) is not None}
            is_in_the_step = bool(weights) and weights <= replayed_weights
            has_room = exposed + count <= _MOST_FLOATS_EXPOSED
            if is_static or kind not in kinds or (has_room and not is_in_the_step):
                kinds.add(kind)
                exposed += count
                yield operator

    def _quantized_operators(self) -> Iterator[Any]:
        subgraph = self._stored.subgraph
        quantized = {n for n, tensor in enumerate(subgraph.tensors) if is_scaled(tensor)}
        varying = set(map(id, varying_operators(subgraph)))
        for operator in subgraph.operators:
            touches_one = not quantized.isdisjoint([*operator.inputs, *operator.outputs])
            if id(operator) in varying:
                if touches_one or self._calls_a_quantized_subgraph(operator):
                    yield operator
            elif touches_one:  # it widens a weight as the graph loads
                quantized.update(operator.outputs)

    def _calls_a_quantized_subgraph(self, operator: Any) -> bool:
        options = operator.builtinOptions or operator.builtinOptions2
        called = (
            (n for name, n in vars(options).items() if "SubgraphIndex" in name) if options else ()
        )
        return any(any(map(is_scaled, self._stored.model.subgraphs[n].tensors)) for n in called)

    def run(self, feed: Arrays) -> tuple[Arrays, float]:
        sources = {n for op in self._operators for n in op.inputs} & self._varying
        outputs, tensors = self._run_exposed(feed, sorted({*sources, *self._results}))
        if not self._results:
            return outputs | as_output([]), 0.0
        ours = TfliteInFloat(self._graph)
        given = {n: self._as_we_read_it(n, tensors[n]) for n in sources}
        read = self._run_pieces(ours, given, tensors)
        found = (
            self._compare(operator, n, tensors[n], read[numbered(n)], ours)
            for operator in self._operators
            for n in operator.outputs
        )
        return outputs | as_output(found), 0.0

    def _run_exposed(self, feed: Arrays, wanted: list[int]) -> tuple[Arrays, dict[int, np.ndarray]]:
        editor = TfliteEditor(self._graph)
        inputs, outputs = (_ends(editor, side) for side in ("inputs", "outputs"))
        given = {index: feed[name] for name, index in inputs.items()}
        made = [n for n in dict.fromkeys([*outputs.values(), *wanted]) if n not in given]
        editor.set_ends("outputs", made)
        found = self._run_file(editor.save(self._new_folder(), {})[0], feed)
        tensors = given | {n: found[numbered(n)] for n in made}
        return {name: tensors[index] for name, index in outputs.items()}, tensors

    def _run_pieces(
        self, ours: TfliteInFloat, given: dict[int, np.ndarray], computed: dict[int, np.ndarray]
    ) -> Arrays:
        """Each tensor that is `given` becomes an input, so that no operator feeds another."""
        subgraph = ours.subgraph
        for index, values in computed.items():
            subgraph.tensors[index].shape = list(values.shape)
            subgraph.tensors[index].shapeSignature = None
        inputs = {n: ours.add_tensor(subgraph, subgraph.tensors[n]) for n in given}
        needed, kept = set(self._results), []
        for operator in reversed(subgraph.operators):
            if not needed.isdisjoint(operator.outputs):
                operator.inputs = [inputs.get(n, n) for n in operator.inputs]
                needed.update(operator.inputs)
                kept.append(operator)
        subgraph.operators = kept[::-1]
        ours.keep_only(needed)
        ours.set_ends("inputs", list(inputs.values()))
        ours.set_ends("outputs", self._results)
        path, _ = ours.write(self._new_folder(), as_stored)
        return self._run_file(path, {numbered(inputs[n]): values for n, values in given.items()})

    def _new_folder(self) -> Path:
        """In place of the last, so that one copy is on the disk at a time."""
        shutil.rmtree(self._folder)
        self._folder.mkdir()
        return self._folder

    def _run_file(self, path: Path, feed: Arrays) -> Arrays:
        loaded = self._load(read_tflite(path, self._graph.signature))
        outputs, _ = loaded.run(feed)
        loaded.close()
        return outputs

    def _levels(self, index: int, integers: np.ndarray) -> np.ndarray:
        """Less their zero point."""
        grid = scale_and_zero(self._stored.subgraph.tensors[index])
        assert grid
        return np.asarray(integers.astype(np.float32) - grid[1])

    def _as_we_read_it(self, index: int, values: np.ndarray) -> np.ndarray:
        if values.dtype.kind == "f":
            return values.astype(np.float32, copy=False)
        if grid := scale_and_zero(self._stored.subgraph.tensors[index]):
            return np.asarray(self._levels(index, values) * np.float32(grid[0]))
        return values

    def _compare(
        self, operator: Any, index: int, computed: np.ndarray, read: np.ndarray, ours: TfliteInFloat
    ) -> Replayed:
        tensor, kind = self._stored.subgraph.tensors[index], self._stored.name_of(operator)
        names = numbered(index), f"{kind} {shortened(tensor.name.decode(errors='replace'))}"
        has_steps_within = self._calls_a_quantized_subgraph(operator) or "LSTM" in kind
        if (ends := ours.ends_of(tensor)) and not has_steps_within:
            kept = self._channels_with_a_whole_bias(operator)
            levels, read = self._levels(index, computed)[kept], read[kept]
            return compare_levels(
                names, levels, read, ends, "product" if kind in _PRODUCTS else "other"
            )
        # XNNPACK rounds the floats that meet an integer weight.
        rounds_inside = kind != "DEQUANTIZE"
        return compare_floats(names, self._as_we_read_it(index, computed), read, rounds_inside)

    def _channels_with_a_whole_bias(self, operator: Any) -> Any:
        """The sums of one that overflowed wrap around. Its loss is a cost, as the summary says."""
        bias = self._stored.subgraph.tensors[operator.inputs[-1]]
        is_of_32_bits = bias.type == self._stored.schema.TensorType.INT32 and is_scaled(bias)
        if is_of_32_bits and (data := self._stored.data_of(bias)) is not None:
            return ..., ~overflows(np.asarray(data).view(np.int32))
        return ...

    def end_profile(self) -> dict[str, Any]:
        return {}

    def close(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)


def _ends(editor: TfliteEditor, side: str) -> dict[str, int]:
    """The inputs or the outputs, by the names that a feed or a result gives them."""
    if editor.signature:
        return {end.name.decode(): end.tensorIndex for end in getattr(editor.signature, side)}
    return {editor.subgraph.tensors[n].name.decode(): n for n in getattr(editor.subgraph, side)}
