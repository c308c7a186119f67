"""A decoder of one layer in each layout of state, sound or with a fault, built from ONNX text."""

import numpy as np
import onnx

from support.graphs import random_values

VOCABULARY, WIDTH, WINDOW, SLOTS = 32, 8, 6, 64
_START = """
    x = Gather(table, input_ids)
    placed = Gather(places, position_ids)
    h = Add(x, placed)
    q = Unsqueeze(h, one)
    k = MatMul(q, wk)
    v = MatMul(q, wv)
"""
_END = """
    keys_t = Transpose<perm = [0, 1, 3, 2]>(all_key)
    scores = MatMul(q, keys_t)
    masked = Add(scores, attention_mask)
    shares = Softmax<axis = -1>(masked)
    mixed = MatMul(shares, all_value)
    rows = Squeeze(mixed, one)
    logits = MatMul(rows, head)
"""
_WRITE = """
    slots_K = Reshape(PLACE, column)
    size_K = Shape(NEW)
    spread_K = Expand(slots_K, size_K)
    present_0_K = ScatterElements<axis = 2>(past_0_K, spread_K, NEW)
"""
_READ = "  all_K = Identity(present_0_K)"
# The past's slots, the tokens of a call, and what happens to the keys and to the values.
LAYOUTS = {
    "growing": ("past", "new", "present_0_K = Concat<axis = 2>(past_0_K, NEW)" + _READ),
    "fixed": (SLOTS, "new", _WRITE.replace("PLACE", "position_ids") + _READ),
    "ring": (
        WINDOW,
        1,
        "ring_K = Mod(position_ids, window)" + _WRITE.replace("PLACE", "ring_K") + _READ,
    ),
    "shifted": (
        SLOTS,
        1,
        "all_K = Concat<axis = 2>(past_0_K, NEW)  present_0_K = Slice(all_K, one, far, two)",
    ),
    "written by the caller": (
        SLOTS,
        "new",
        "all_K = Concat<axis = 2>(past_0_K, NEW)  present_0_K = Identity(NEW)",
    ),
    "int8": (
        "past",
        "new",
        "steps_K = QuantizeLinear(NEW, scale, zero)"
        "  present_0_K = Concat<axis = 2>(past_0_K, steps_K)"
        "  all_K = DequantizeLinear(present_0_K, scale, zero)",
    ),
}  # fmt: skip
_RECURRENT = """
    g (int64[rows, 1] input_ids, float[rows, 8] state_0_in) => (float[rows, 1, 32] logits, float[rows, 8] state_0_out) {
        ids = Squeeze(input_ids, one)
        x = Gather(table, ids)
        carried = MatMul(state_0_in, wk)
        summed = Add(x, carried)
        state_0_out = Tanh(summed)
        scores = MatMul(state_0_out, head)
        logits = Unsqueeze(scores, one)
    }"""  # noqa: E501


def _text(layout):
    if layout == "recurrent":
        return _RECURRENT
    past, new, keeping = LAYOUTS[layout]
    rows, kind = "rows" if past == "past" else 1, "uint8" if layout == "int8" else "float"
    inputs = [f"int64[{rows}, {new}] {name}" for name in ("input_ids", "position_ids")]
    inputs.append(f"float[{rows}, 1, {new}, seen] attention_mask")
    inputs += [f"{kind}[{rows}, 1, {past}, {WIDTH}] past_0_{name}" for name in ("key", "value")]
    outputs = [f"{kind}[{rows}, 1, kept, {WIDTH}] present_0_{name}" for name in ("key", "value")]
    both = [keeping.replace("_K", f"_{name}").replace("NEW", name[0]) for name in ("key", "value")]
    outputs.insert(0, f"float[{rows}, {new}, {VOCABULARY}] logits")
    ends = f"({', '.join(inputs)}) => ({', '.join(outputs)})"
    return f"g {ends} {{ {_START} {' '.join(both)} {_END} }}"


def save_decoder(layout, fault=("", ""), scale=0.04):
    """`fault` is a piece of its text, and what takes that place."""
    assert fault[0] in (text := _text(layout))
    model = onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["" : 21]> {text.replace(*fault)}'
    )
    matrices = {"table": VOCABULARY, "places": 2 * SLOTS, "wk": WIDTH, "wv": WIDTH}
    stored = {
        n: random_values(rows, WIDTH, seed=len(n) + rows) / 1.5 for n, rows in matrices.items()
    }
    stored |= {
        "wv": stored["wv"].T,
        "head": random_values(WIDTH, VOCABULARY),
        "scale": np.float32(scale),
    }
    numbers = {"one": [1], "two": [2], "far": [999], "window": WINDOW, "column": [1, 1, -1, 1]}
    stored |= {name: np.array(x) for name, x in numbers.items()} | {"zero": np.uint8(128)}
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(np.asarray(x), n) for n, x in stored.items()
    )
    onnx.save(model, "decoder.onnx")
    return "decoder.onnx"
