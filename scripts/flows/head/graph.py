"""Write a head as an A16W8 QDQ graph, node for node as ONNX Runtime's `quantize_static` would.

That function holds several float copies of all the weights at once. Here only the int8 ones
are ever whole, and a test holds the two results equal.
"""

from pathlib import Path
from typing import Any

import numpy as np

from edgeproof.errors import require
from edgeproof.storage.files import write_bytes

INPUT, OUTPUT = "x", "logits_concatenated"
OPSET, IR_VERSION = 21, 10

Bounds = tuple[float, float]


class HeadGraph:
    """Each method adds nodes, and returns the name of the tensor that they give."""

    def __init__(self, hidden: int, vocabulary: int) -> None:
        self._onnx = require("onnx", "onnx-tools")
        self._hidden = hidden
        helper, float32 = self._onnx.helper, self._onnx.TensorProto.FLOAT
        inputs = [helper.make_tensor_value_info(INPUT, float32, [1, 1, hidden])]
        outputs = [helper.make_tensor_value_info(OUTPUT, float32, [1, vocabulary])]
        self._model = helper.make_model(
            helper.make_graph([], "head", inputs, outputs),
            opset_imports=[helper.make_opsetid("", OPSET)],
            ir_version=IR_VERSION,
            producer_name="edgeproof",
        )

    def node(self, operator: str, name: str, *inputs: str, **attributes: Any) -> str:
        made = self._onnx.helper.make_node(operator, inputs, [name], name, **attributes)
        self._model.graph.node.append(made)
        return name

    def constant(self, name: str, values: Any, dtype: Any = np.float32) -> str:
        array = np.asarray(values, dtype)
        tensor = self._model.graph.initializer.add(name=name, dims=array.shape)
        tensor.data_type = self._onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
        tensor.raw_data = array.tobytes()
        return name

    def rms_norm(self, epsilon: float, gain: np.ndarray | None) -> str:
        """The input, normalized and flattened to [1, hidden]."""
        node, constant = self.node, self.constant
        squares = node("Pow", "squares", INPUT, constant("two", 2))
        power = node("ReduceMean", "power", squares, constant("last_axis", [-1], np.int64))
        rms = node("Sqrt", "rms", node("Add", "padded", power, constant("epsilon", epsilon)))
        normed = node("Div", "normed", INPUT, rms)
        if gain is not None:
            normed = node("Mul", "gained", normed, constant("gain", gain))
        return node("Reshape", "flat", normed, constant("flat_shape", [1, self._hidden], np.int64))

    def uint16(self, tensor: str, bounds: Bounds) -> str:
        """Round a tensor to 16 bits between `bounds`, which are widened to hold zero."""
        low, high = min(bounds[0], 0.0), max(bounds[1], 0.0)
        step = (high - low) / 65535 or 1.0
        grid = (
            self.constant(f"{tensor}_scale", step),
            self.constant(f"{tensor}_zero_point", round(-low / step), np.uint16),
        )
        rounded = self.node("QuantizeLinear", f"{tensor}_quantized", tensor, *grid)
        return self.node("DequantizeLinear", f"{tensor}_dequantized", rounded, *grid)

    def shard(self, x: str, offset: int, weights: np.ndarray, step: float, bounds: Bounds) -> str:
        """`x` times int8 `weights` of [hidden, columns], with one scale for them all."""
        name = f"weight_offset_{offset}"
        dequantized = self.node(
            "DequantizeLinear",
            name,
            self.constant(f"{name}_quantized", weights, np.int8),
            self.constant(f"{name}_scale", step),
            self.constant(f"{name}_zero_point", 0, np.int8),
        )
        return self.uint16(self.node("MatMul", f"logits_offset_{offset}", x, dequantized), bounds)

    def save(self, path: Path, name: str, note: str) -> None:
        """`name` must be this graph's alone: the NPU mixes up graphs that are named alike."""
        self._model.graph.name = name
        self._model.metadata_props.add(key="edgeproof", value=note)
        write_bytes(path, self._model.SerializeToString())
