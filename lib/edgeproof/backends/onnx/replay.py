"""Run an ONNX graph with its quantized tensors exposed, and our reading of each quantized
operator on the inputs that the runtime gave it. This runs inside the runner's child.

Exposing a tensor can keep the runtime from fusing operators. So it first saves the graph that it
would run, and the tensors are exposed in that.
"""

import shutil
import tempfile
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from edgeproof.backends.onnx.cuts import Cuts, name_each_node, quantizers_by_node
from edgeproof.backends.onnx.editing import Node, OnnxFile, further_outputs, typed
from edgeproof.backends.onnx.in_float import rounding_nodes
from edgeproof.backends.onnx.lowering import MOVES, Lowered
from edgeproof.backends.onnx.saturation import make_weights_unsigned
from edgeproof.backends.onnx.session import OnnxSession, ort, session_options
from edgeproof.backends.onnx.widening import widen
from edgeproof.backends.options import RunOptions
from edgeproof.backends.processors import CPU_PROVIDER
from edgeproof.graphs import Graph, Tensor
from edgeproof.graphs.kv_cache import cache_tensors
from edgeproof.graphs.quantized import as_stored
from edgeproof.graphs.replayed import Kernel, Replayed, as_output, compare_floats, compare_levels
from edgeproof.storage.arrays import Arrays

_PRODUCTS = ("QLinearConv", "QLinearMatMul", "QGemm")
_ROUND_INSIDE = (
    "DynamicQuantizeLSTM",
    "GroupQueryAttention",
    "MatMulNBits",
    "QEmbedLayerNormalization",
)
# They change what a tensor of the same name holds, and no kernel.
_OPTIMIZERS_LEFT_OUT = [
    "DoubleQDQPairsRemover",
    "TransposeOptimizer",
    "TransposeOptimizer_CPUExecutionProvider",
]
_ANY = Tensor("", None)


class OnnxReplay:
    def __init__(self, graph: Graph, options: RunOptions, log: Path) -> None:
        self._graph, self._options, self._log = graph, replace(options, replays=""), log
        self._in_place = replace(self._options, weights_in_place=True)
        self._folder = Path(tempfile.mkdtemp())
        model = OnnxFile(graph.path)
        was_renamed = name_each_node(model)
        quantizer_of_node = quantizers_by_node(model)
        path = _saved(model, self._folder / "named.onnx") if was_renamed else graph.path
        self._optimized = OnnxFile(self._optimize(path))
        widen(model)
        self._ours = Lowered(model)
        cuts = Cuts(self._optimized, self._ours, graph.inputs, quantizer_of_node)
        self._names, self._results, self._sources = cuts.names, cuts.results, cuts.sources
        self._pieces: Graph | None = None
        self._behind_hidden_rounding: set[str] = set()
        self.facts: dict[str, Any] = {"provider": CPU_PROVIDER}

    def _optimize(self, path: Path) -> Path:
        settings, saved = session_options(self._in_place), self._folder / "optimized.onnx"
        extended = ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED  # the next only changes layouts
        if int(settings.graph_optimization_level) > int(extended):
            settings.graph_optimization_level = extended
        settings.optimized_model_filepath = str(saved)
        file_name = "session.optimized_model_external_initializers_file_name"
        settings.add_session_config_entry(file_name, f"{saved.name}.data")
        ort.InferenceSession(str(path), settings, disabled_optimizers=_OPTIMIZERS_LEFT_OUT)
        return saved

    def run(self, feed: Arrays) -> tuple[Arrays, float]:
        """Once only, as our reading is cut to fit this run's tensors."""
        outputs, found = self._replay(self._optimized.path, feed)
        if any(tensor.fault for tensor in found) and make_weights_unsigned(self._optimized):
            outputs, exact = self._replay(
                _saved(self._optimized, self._folder / "exact.onnx"), feed
            )
            found = [
                replace(after, saturates=bool(before.fault and not after.fault))
                for before, after in zip(found, exact, strict=True)
            ]
        return outputs | as_output(found), 0.0

    def _replay(self, optimized: Path, feed: Arrays) -> tuple[Arrays, list[Replayed]]:
        tensors = self._run_exposed(optimized, feed)
        outputs = {name: tensors[name] for name in self._graph.outputs}
        if not self._results:
            return outputs, []
        given = {name: _widened(values) for name, values in feed.items()}
        for name in {*self._sources, *self._results}:
            given[self._names[name]] = self._as_we_read_it(name, tensors[name])
        self._pieces = pieces = self._pieces or self._write_pieces(given)
        own_feed = {name: self._fed(name, given[name]) for name in pieces.inputs}
        read = self._run_plainly(pieces, own_feed, self._in_place)
        return outputs, [self._compare(name, tensors[name], read) for name in self._results]

    def _run_exposed(self, optimized: Path, feed: Arrays) -> Arrays:
        exposed = sorted({*self._sources, *self._results} - self._graph.outputs.keys())
        path = self._folder / "exposed.onnx"
        shutil.copyfile(optimized, path)
        with path.open("ab") as stream:
            stream.write(further_outputs(exposed))
        outputs = {**self._graph.outputs, **dict.fromkeys(exposed, _ANY)}
        graph = replace(self._graph, path=path, outputs=outputs)
        return self._run_plainly(graph, feed, self._options)

    def _run_plainly(self, graph: Graph, feed: Arrays, options: RunOptions) -> Arrays:
        own = dict(options.session_config)
        own.pop("graph_optimization_level", None)
        options = replace(options, optimize=False, session_config=own)
        return OnnxSession(graph, options, self._log).run(feed)[0]

    def _levels(self, name: str, integers: np.ndarray) -> np.ndarray:
        """Less their zero point."""
        grid = self._ours.grids[self._names[name]]
        assert grid
        was_made_unsigned = (grid.dtype, integers.dtype.name) == ("int8", "uint8")
        return integers.astype(np.float32) - np.float32(grid.zero.item() + 128 * was_made_unsigned)

    def _as_we_read_it(self, name: str, values: np.ndarray) -> np.ndarray:
        if grid := self._ours.grids.get(self._names[name]):
            return np.asarray(self._levels(name, values) * np.float32(grid.scale.item()))
        return _widened(values) if name not in self._integer_sums else values.astype(np.float32)

    @cached_property
    def _integer_sums(self) -> set[str]:
        origins = self._ours.origins.items()
        return {name for name, node in origins if node.operator in ("MatMulInteger", "ConvInteger")}

    def _write_pieces(self, given: Arrays) -> Graph:
        """Each tensor that is `given` is an input, and what we make of it an output."""
        body = self._ours.model.body
        self._behind_hidden_rounding = self._behind_quantizers_that_are_not(given)
        body.rewrite(lambda node: self._with_rounding(node, given))
        for node in body.nodes:
            node.outputs = [f"{name}/read" if name in given else name for name in node.outputs]
        body.outputs = {f"{self._names[name]}/read": b"" for name in self._results}
        body.prune()
        needed = given.keys() & {name for node in body.nodes for name in node.reads}
        body.inputs = {
            name: typed(name, self._fed(name, given[name]).dtype.name) for name in needed
        }
        (folder := self._folder / "pieces").mkdir()
        path, _ = self._ours.write(folder, as_stored)
        inputs, outputs = (dict.fromkeys(side, _ANY) for side in (body.inputs, body.outputs))
        return replace(self._graph, path=path, inputs=inputs, outputs=outputs)

    def _behind_quantizers_that_are_not(self, given: Arrays) -> set[str]:
        """Where the runtime hides a tensor, its rounding and ours may fall otherwise."""
        hidden = {name for name in self._ours.quantizers if self._ours.grids[name]} - given.keys()
        behind = set()
        for node in self._ours.model.body.nodes:
            if not hidden.isdisjoint(node.reads):
                behind.update(node.outputs)
                hidden.update(node.outputs - given.keys())
        return behind

    def _fed(self, name: str, values: np.ndarray) -> np.ndarray:
        """A cache of integers is one of floats in our reading."""
        is_a_cache = (
            name in self._graph.inputs and cache_tensors([name]) and values.dtype.kind != "f"
        )
        if not is_a_cache:
            return values
        grid = self._ours.grids.get(name)
        return np.asarray((values - grid.zero) * grid.scale if grid else values, np.float32)

    def _with_rounding(self, node: Node, given: Arrays) -> list[Node] | None:
        """The quantizers inside a piece round as they did."""
        name = node.outputs[0]
        if name in self._scales_of_dynamic_quantizers:
            return [replace(node, outputs=[f"{name}/unused"])]
        if not (quantizer := self._ours.quantizers.get(name)) or name in given:
            return None
        if self._ours.grids[name]:
            return rounding_nodes(self._ours, name, node.inputs[0], name)
        levels, zero, one = (
            f"{name}/levels",
            f"{name}/zero",
            self._ours.model.number("edgeproof:1", 1),
        )
        return [
            replace(quantizer, outputs=[levels, quantizer.outputs[1], zero]),
            Node("DequantizeLinear", [levels, one, zero], [name]),
        ]

    @cached_property
    def _scales_of_dynamic_quantizers(self) -> set[str]:
        ours = self._ours
        return {node.outputs[1] for name, node in ours.quantizers.items() if not ours.grids[name]}

    def _compare(self, name: str, computed: np.ndarray, read: Arrays) -> Replayed:
        tensor, nodes = self._names[name], self._results[name]
        main = next((node for node in reversed(nodes) if node.operator not in MOVES), nodes[-1])
        names = tensor, f"{main.operator} {main.name}"
        ours, grid = read[f"{tensor}/read"], self._ours.grids.get(tensor)
        rounds_inside = tensor in self._behind_hidden_rounding
        if grid:
            kernel: Kernel = "product" if main.operator in _PRODUCTS else "other"
            if rounds_inside or self._ours.model.widened:
                kernel = "rounds inside"
            return compare_levels(names, self._levels(name, computed), ours, grid.ends, kernel)
        rounds_inside |= any(node.operator in _ROUND_INSIDE or node.bodies for node in nodes)
        return compare_floats(
            names, computed, ours, rounds_inside or bool(self._ours.model.widened)
        )

    def end_profile(self) -> dict[str, Any]:
        return {}

    def close(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)


def _widened(values: np.ndarray) -> np.ndarray:
    return values.astype(np.float32) if values.dtype == np.float16 else values


def _saved(model: OnnxFile, path: Path) -> Path:
    with path.with_name(f"{path.name}.data").open("wb") as weights:
        model.save(path, weights)
    return path
