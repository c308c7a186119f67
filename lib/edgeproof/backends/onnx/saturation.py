"""With no VNNI, ONNX Runtime adds pairs of uint8 x int8 products in 16 bits, which can saturate.
Its sums of uint8 x uint8 products are exact. Its own switch for that fails on shared constants."""

import numpy as np

from edgeproof.backends.onnx.editing import OnnxFile

# The places of the input's zero point, and of each weight with its own.
_PRODUCTS: dict[str, tuple[int | None, dict[int, int]]] = {
    "ConvInteger": (2, {1: 3}),
    "DynamicQuantizeLSTM": (None, {1: 9, 2: 11}),
    "DynamicQuantizeMatMul": (None, {1: 3}),
    "MatMulInteger": (2, {1: 3}),
    "MatMulIntegerToFloat": (4, {1: 5}),
    "QAttention": (6, {1: 7}),
    "QGemm": (2, {3: 5}),
    "QLinearConv": (2, {3: 5}),
    "QLinearMatMul": (2, {3: 5}),
}


def make_weights_unsigned(model: OnnxFile) -> bool:
    """Where they meet unsigned inputs. Returns whether any did."""

    def is_signed(name: str) -> bool:
        return name in model.tensors and model.describe(name)[0] == "int8"

    def unsigned(name: str, signed: np.ndarray) -> str:
        return model.number(f"{name}/unsigned", signed.astype(np.int16) + 128, np.uint8)

    any_did = False
    for node in model.body.walk():
        input_zero, weights = _PRODUCTS.get(node.operator, (None, {}))
        if input_zero is not None and is_signed(node.input(input_zero)):
            continue
        for place, zero_place in weights.items():
            if is_signed(weight := node.input(place)):
                zero, any_did = node.input(zero_place), True
                node.inputs += [""] * (zero_place + 1 - len(node.inputs))
                node.inputs[place] = unsigned(weight, model.read(weight))
                node.inputs[zero_place] = unsigned(zero, model.read(zero) if zero else np.zeros(()))
    return any_did
