"""Quantize the operators that LiteRT computes on integers, and that ai-edge-quantizer leaves out.

While the quantizer runs, each goes by the code of an operator that it knows, and whose tensors have
the same shapes and take their scales by the same rule. The proof replays it as it does any other.
"""

from pathlib import Path
from typing import Any

from edgeproof.backends.litert.editing import TfliteEditor
from edgeproof.errors import require
from edgeproof.storage.files import write_bytes
from flows.toolchains.litert.litert_export import EXTRA
from flows.toolchains.rounding.ranges import Range

_WITH_A_RANGE_OF_THEIR_OWN = (
    "ABS", "ELU", "EXP", "LEAKY_RELU", "LOG", "LOG_SOFTMAX", "RELU6", "RELU_0_TO_1", "RELU_N1_TO_1",
)  # fmt: skip
_COMPARISONS = ("GREATER", "GREATER_EQUAL", "LESS", "LESS_EQUAL")
_STAND_INS = {
    **dict.fromkeys(_WITH_A_RANGE_OF_THEIR_OWN, "GELU"),
    **dict.fromkeys(_COMPARISONS, "EQUAL"),
    "MINIMUM": "MAXIMUM",
    "PRELU": "MUL",
    "REDUCE_MAX": "REDUCE_MIN",
}
_ONLY_IN_8_BITS = {*_COMPARISONS, "ELU", "LOG_SOFTMAX", "PRELU", "RELU_0_TO_1", "RELU_N1_TO_1"}
# The kernels of these take no other range for their output.
FIXED_RANGES = {"LOG_SOFTMAX": Range(-255 / 16, 0.0)}

OperatorCodes = dict[int, Any]  # by their places in a model's table


def put_in(editor: TfliteEditor, bits: int) -> OperatorCodes:
    """Returns the codes that were replaced."""
    codes, replaced = editor.model.operatorCodes, OperatorCodes()
    names = {
        operator.opcodeIndex: editor.name_of(operator)
        for subgraph in editor.model.subgraphs
        for operator in subgraph.operators
    }
    for place, name in names.items():
        if name in _STAND_INS and (bits == 8 or name not in _ONLY_IN_8_BITS):
            replaced[place] = codes[place]
            codes[place] = editor.operator_code(_STAND_INS[name])
    return replaced


def take_out(quantized: Path, replaced: OperatorCodes) -> None:
    """With LiteRT's own writer, which keeps the weights where a microcontroller looks for them."""
    if not replaced:
        return
    flatbuffers = require("ai_edge_litert.tools.flatbuffer_utils", EXTRA)
    model = flatbuffers.read_model_from_bytearray(quantized.read_bytes())
    for place, code in replaced.items():
        model.operatorCodes[place] = code
    write_bytes(quantized, bytes(flatbuffers.convert_object_to_bytearray(model)))
