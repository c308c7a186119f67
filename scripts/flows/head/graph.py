"""Write a head as an A16W8 QDQ graph, node for node as ONNX Runtime's `quantize_static` would.

That function holds several float copies of all the weights at once. Here only the int8 ones
are ever whole, and a test holds the two results equal.
"""

from pathlib import Path

import numpy as np
import onnx_ir as ir

from flows.toolchains.onnx.builder import GraphBuilder

OPSET, IR_VERSION = 21, 10

Bounds = tuple[float, float]


class HeadGraph(GraphBuilder):
    def __init__(self, hidden: int, vocabulary: int) -> None:
        x = ir.val("x", ir.DataType.FLOAT, [1, 1, hidden])
        graph = ir.Graph([x], [], nodes=[], opset_imports={"": OPSET})
        super().__init__(ir.Model(graph, ir_version=IR_VERSION, producer_name="edgeproof"))
        self._hidden, self._vocabulary = hidden, vocabulary

    def rms_norm(self, epsilon: float, gain: np.ndarray | None) -> ir.Value:
        """The input, normalized and flattened to [1, hidden]."""
        add, constant, x = self.add, self.constant, self.values["x"]
        squares = add("Pow", x, constant(2, np.float32, "two"), name="squares")
        power = add("ReduceMean", squares, constant([-1], np.int64, "last_axis"), name="power")
        padded = add("Add", power, constant(epsilon, np.float32, "epsilon"), name="padded")
        normed = add("Div", x, add("Sqrt", padded, name="rms"), name="normed")
        if gain is not None:
            normed = add("Mul", normed, constant(gain, np.float32, "gain"), name="gained")
        return add("Reshape", normed, constant([1, self._hidden], np.int64, "shape"), name="flat")

    def uint16(self, value: ir.Value, bounds: Bounds) -> ir.Value:
        """Round a tensor to 16 bits between `bounds`, which are widened to hold zero."""
        low, high = min(bounds[0], 0.0), max(bounds[1], 0.0)
        step = (high - low) / 65535 or 1.0
        scale = self.constant(step, np.float32, f"{value.name}_scale")
        zero = self.constant(round(-low / step), np.uint16, f"{value.name}_zero_point")
        rounded = self.add("QuantizeLinear", value, scale, zero, name=f"{value.name}_quantized")
        return self.add("DequantizeLinear", rounded, scale, zero, name=f"{value.name}_dequantized")

    def shard(self, x: ir.Value, offset: int, weights: np.ndarray, step: float) -> ir.Value:
        """`x` times int8 `weights` of [hidden, columns], with one scale for them all."""
        name = f"weight_offset_{offset}"
        stored = self.constant(weights, np.int8, f"{name}_quantized")
        scale = self.constant(step, np.float32, f"{name}_scale")
        zero = self.constant(0, np.int8, f"{name}_zero_point")
        matrix = self.add("DequantizeLinear", stored, scale, zero, name=name)
        return self.add("MatMul", x, matrix, name=f"logits_offset_{offset}")

    def end_in(self, logits: ir.Value) -> "HeadGraph":
        logits.name = logits.producer().name = "logits_concatenated"
        logits.dtype, logits.shape = ir.DataType.FLOAT, ir.Shape([1, self._vocabulary])
        self.graph.outputs.append(logits)
        return self

    def write(self, path: Path, name: str, note: str) -> None:
        """`name` must be this graph's alone: the NPU mixes up graphs that are named alike."""
        self.graph.name, self.model.metadata_props["edgeproof"] = name, note
        self.save(path)
