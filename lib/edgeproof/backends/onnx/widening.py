"""Make every fp16 and bf16 tensor of an ONNX graph an fp32 one."""

from edgeproof.backends.onnx.editing import CODES, Body, Node, OnnxFile, encoded
from edgeproof.backends.onnx.protobuf import ProtobufReader
from edgeproof.backends.onnx.values import tensor_values

_NARROW = ("float16", "bfloat16")
_NARROW_CODES = [CODES[name] for name in _NARROW]
_NAMES_A_TYPE = ("to", "dtype", "output_dtype", "precision")
# From a TypeProto's fields to those that lead on to a tensor's: in a sequence, or an optional.
_TENSOR, _HOLDERS = 1, (4, 9)


def widen(model: OnnxFile) -> None:
    for name in model.tensors:
        if (dtype := model.describe(name)[0]) in _NARROW:
            model.widened[name] = dtype
    _widen_ends(model.body)
    for node in model.body.walk():
        _widen_attributes(node)
        for body in node.bodies:
            _widen_ends(body)


def _widen_attributes(node: Node) -> None:
    for name in node.attributes.keys() & _NAMES_A_TYPE:
        if node.number(name) in _NARROW_CODES:
            node.attributes[name] = CODES["float32"]
    if node.operator == "ConstantOfShape" and (stored := node.attributes.get("value")):
        reader = ProtobufReader(stored)
        tensor = reader.message(reader.message(range(len(stored)))[5][0])
        if tensor[2][-1] == CODES["float16"]:
            raw = tensor_values(reader, tensor).astype("float32").tobytes()
            wide = encoded(1, 1) + encoded(2, CODES["float32"]) + encoded(9, raw)
            node.attributes["value"] = encoded(1, "value") + encoded(5, wide) + encoded(20, 4)


def _widen_ends(body: Body) -> None:
    """Each keeps its shape."""
    for side in (body.inputs, body.outputs):
        for name, described in side.items():
            reader = ProtobufReader(changed := bytearray(described))
            for kind in reader.message(range(len(changed)))[2]:
                _widen_type(reader, kind)
            side[name] = bytes(changed)


def _widen_type(reader: ProtobufReader, kind: range) -> None:
    fields = reader.message(kind)
    for holder in reader.messages(*(fields[number] for number in _HOLDERS)):
        for inner in holder[1]:
            _widen_type(reader, inner)
    for tensor in fields[_TENSOR]:
        for number, code, whole in list(reader.fields(tensor)):
            if number == 1 and code in _NARROW_CODES:
                reader.data[whole.stop - 1] = CODES["float32"]
