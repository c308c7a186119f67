"""Recipes in QDQ nodes, with ranges that are calibrated on the search cases. onnxruntime's own
tools write them. They speed convolutions up, and they are what an NPU takes."""

import copy
import tempfile
from collections.abc import Callable, Collection
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnxruntime.quantization.onnx_model import ONNXModel

from edgeproof.errors import first_line, require
from edgeproof.graphs.state import State
from edgeproof.storage.arrays import Arrays
from flows.toolchains.onnx import files
from flows.toolchains.onnx.recipes import layers, with_nncf
from flows.toolchains.onnx.recipes.by_size import Moments, Recipe, Unsuited
from flows.toolchains.onnx.recipes.layers import Layer
from flows.toolchains.protocol import Calibration
from flows.toolchains.staging import staged

_CALIBRATED_CASES = 32
# A mask's usual constant would be one end of a range, and leave no steps for the scores. This one
# still takes all weight from a softmax.
_MASK, _MASKS_FROM = -100.0, -1e4
_FOR_NPU = {"int8": ("qdq8", "QUInt8"), "a16w8": ("a16w8", "QUInt16")}
_LAYERS = ("Conv", "ConvTranspose", "Gemm", "MatMul")
_BOUNDED = ("Clip", "Softmax")  # a Clip is dropped, as its range does its work


class _Reader:
    """One case at a time, as a histogram's calibrator keeps all tensors of those that it gets."""

    def __init__(self, calibration: Calibration) -> None:
        self._cases, self._feed = calibration.some_cases(_CALIBRATED_CASES), calibration.feed
        self._left = iter(self._cases)

    def __len__(self) -> int:
        return len(self._cases)

    def set_range(self, start_index: int, end_index: int) -> None:
        self._left = iter(self._cases[start_index:end_index])

    def get_next(self) -> Arrays | None:
        return next(map(self._feed, self._left), None)


class Static:
    def __init__(self, calibration: Calibration) -> None:
        self._calibration = calibration
        self._tools = require("onnxruntime.quantization", "onnx-tools")

    def for_cpu(self) -> dict[str, Recipe]:
        """Weights keep to 7 bits, or sums saturate on x86 without VNNI."""

        def recipe(method: str, **more: Any) -> Recipe:
            return self._recipe(
                lambda model, reader, excluded: self._tools.StaticQuantConfig(
                    reader,
                    self._tools.CalibrationMethod[method],
                    activation_type=self._tools.QuantType.QUInt8,
                    nodes_to_exclude=excluded,
                    per_channel=True,
                    reduce_range=True,
                    use_external_data_format=files.needs_weight_file(model),
                    extra_options={
                        "CalibStridedMinMax": 1,
                        **self._with_a_finer_state(model),
                        **more,
                    },
                )
            )

        return {
            "static": recipe("MinMax"),
            "static-average": recipe("MinMax", CalibMovingAverage=True),
            "static-percentile": recipe("Percentile", CalibTensorRangeSymmetric=False),
            "nncf": partial(with_nncf.write, self._calibration),
        }

    def _with_a_finer_state(self, model: Any) -> dict[str, Any]:
        """In 8 bits, a state that moves by less than a step in each frame would never move."""
        if not (carried := _carrying_the_state(model, self._calibration.state)):
            return {}
        finer = {
            name: [own | {"quant_type": self._tools.QuantType.QUInt16}]
            for name, (own,) in self._doubled_ranges(model).items()
            if name in carried
        }
        return {"TensorQuantOverrides": finer, "UseQDQContribOps": True}

    def for_npu(self, variant: str) -> dict[str, Recipe]:
        """With the limits of QNN's operators, which other NPUs' compilers take too."""
        (name, activations), types = _FOR_NPU[variant], self._tools.QuantType

        def recipe(per_channel: bool, method: str = "MinMax") -> Recipe:
            def configured(model: Any, reader: _Reader, excluded: list[str]) -> Any:
                # Only now, as it imports PyTorch.
                qnn = require("onnxruntime.quantization.execution_providers.qnn", "onnx-tools")
                # QNN cannot compile the nodes with which torch divides a vector by its length.
                if qnn.fusion_lpnorm.FusionLpNormalization(ONNXModel(model)).apply():
                    ONNXModel(model).topological_sort()
                config = qnn.get_qnn_qdq_config(
                    model,
                    reader,
                    self._tools.CalibrationMethod[method],
                    types[activations],
                    types.QInt8 if per_channel else types.QUInt8,
                    per_channel,
                    init_overrides=_overrides(model, types, per_channel),
                    stride=1,
                    nodes_to_exclude=excluded,
                )
                # Or a mask's Where stays in float, which QNN accepts and then cannot compile.
                config.extra_options["ForceQuantizeNoInputCheck"] = True
                if activations == "QUInt16":
                    given = config.extra_options["TensorQuantOverrides"]
                    given.update(self._doubled_ranges(model) | given)
                return config

            return self._recipe(configured)

        recipes = {name: recipe(True), f"{name}-per-tensor": recipe(False)}
        return recipes | ({"qdq8-percentile": recipe(True, "Percentile")} if name == "qdq8" else {})

    def _doubled_ranges(self, model: Any) -> dict[str, Any]:
        """Unseen inputs pass the extremes of the seen ones. Room for them costs one bit of 16."""
        with tempfile.TemporaryDirectory() as folder:
            onnx.save(copy.deepcopy(model), f"{folder}/in.onnx", save_as_external_data=True)
            calibrator = self._tools.create_calibrator(
                f"{folder}/in.onnx", None, f"{folder}/all.onnx", use_external_data_format=True
            )
            calibrator.collect_data(_Reader(self._calibration))
            seen = calibrator.compute_data()
        bounded = {node.output[0] for node in model.graph.node if node.op_type in _BOUNDED}
        return {
            name: [{"rmin": 2 * found.lowest, "rmax": 2 * found.highest}]
            for name, found in seen.items()
            if name not in bounded
        }

    def _recipe(self, configured: Callable[[Any, _Reader, list[str]], Any]) -> Recipe:
        def write(source: Path, target: Path, in_float: Collection[Layer], _: Moments) -> None:
            loaded = _with_small_masks(layers.load(source))
            model, excluded = ir.to_proto(loaded), _float_nodes(loaded, in_float)
            with staged(target) as staging:
                try:
                    config = configured(model, _Reader(self._calibration), excluded)
                    self._tools.quantize(model, staging, config)
                except OSError:
                    raise
                except Exception as error:  # it raises anything from AssertionError up
                    cause = first_line(error)
                    raise Unsuited(f"onnxruntime's quantizer stopped: {cause}") from error

        return write


def _with_small_masks(model: ir.Model) -> ir.Model:
    if not any(node.op_type == "Softmax" for node in model.graph):
        return model
    ir.passes.common.LiftConstantsToInitializersPass(True, 0)(model)
    for stored in model.graph.initializers.values():
        if stored.const_value.dtype == ir.DataType.FLOAT:
            values = stored.const_value.numpy()
            masked = values <= _MASKS_FROM
            if masked.any() and not values[~masked].any():
                small = np.where(masked, np.float32(_MASK), values)
                stored.const_value = ir.tensor(np.asarray(small), name=stored.name)
    return model


def _carrying_the_state(model: Any, state: State) -> set[str]:
    """The tensors by which a state reaches the next one, with no layer between."""
    nodes = [node for node in model.graph.node if node.op_type not in _LAYERS]
    after, before = set(state.values()), set(state)
    for node in nodes:
        after.update(() if after.isdisjoint(node.input) else node.output)
    for node in reversed(nodes):
        before.update(() if before.isdisjoint(node.output) else node.input)
    return after & before


def _float_nodes(model: ir.Model, in_float: Collection[Layer]) -> list[str]:
    """With those that read only their results, or each result would be rounded all the same."""
    weighted = {node for layer in layers.find_layers(model) for node in layer.nodes}
    kept = {node for layer in in_float for node in layer.nodes}
    for node in model.graph:
        makers = {maker.name for maker in node.predecessors()}
        if node.name and node.name not in weighted and makers and makers <= kept:
            kept.add(node.name)
    return sorted(kept)


def _overrides(model: Any, types: Any, per_channel: bool) -> dict[str, Any]:
    """onnxruntime's tool wastes a bit on the sign of a norm's gains, and gives a MatMul's matrix
    one scale in all. With gains of 16 bits, QNN would leave each norm to the CPU."""
    ranks, found = {t.name: len(t.dims) for t in model.graph.initializer}, dict[str, Any]()
    for node in model.graph.node:
        if node.op_type == "LayerNormalization" and node.input[1] in ranks:
            found[node.input[1]] = [{"quant_type": types.QUInt8, "symmetric": False}]
        elif node.op_type == "MatMul" and per_channel and ranks.get(node.input[1]) == 2:
            found[node.input[1]] = [{"quant_type": types.QInt8, "symmetric": True, "axis": 1}]
        elif node.op_type == "LpNormalization":  # whose kernel wraps around past a narrower range
            found[node.output[0]] = [{"rmin": np.float32(-1), "rmax": np.float32(1)}]
    return found
