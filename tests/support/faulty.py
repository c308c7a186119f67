"""A tiny seeded transformer in ONNX, with the faults and rewrites that converters make."""

from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnx import TensorProto, helper, numpy_helper

from support.graphs import save_graph, value

WIDTH, HEADS, VOCABULARY = 16, 2, 32


class Transformer:
    """Builds the same function in several ways. `change` maps a weight's name to its fault."""

    def __init__(self, seed=0, layers=2, norm="fused", int8=False, loud=None, change=None):
        self.nodes, self.weights = [], {}
        self._random, self._norm, self._int8 = np.random.default_rng(seed), norm, int8
        self._loud, self._change = loud, change or {}
        hidden = self.op("embed", "Gather", self.weight("embed", VOCABULARY, WIDTH), "input_ids")
        mask = self.op("mask", "Cast", "attention_mask", to=TensorProto.FLOAT)
        mask = self.op("mask", "Sub", self.constant("mask/one", 1), mask)
        mask = self.op("mask", "Mul", mask, self.constant("mask/lowest", -1e9))
        mask = self.op("mask", "Reshape", mask, self.integers("mask/shape", [0, 1, 1, -1]))
        for layer in range(layers):
            hidden = self.feed_forward(f"{layer}", self.attention(f"{layer}", hidden, mask))
        pooled = self.op("pool", "Gather", hidden, self.integers("pool/first", 0), axis=1)
        self.linear("head", pooled, WIDTH, 3)
        self.nodes[-1].output[0] = "logits"

    def op(self, place, op_type, *inputs, **attributes):
        name = f"/{place}/{op_type}"
        self.nodes.append(helper.make_node(op_type, inputs, [f"{name}_out"], name, **attributes))
        return f"{name}_out"

    def constant(self, name, values):
        changed = self._change.get(name, lambda same: same)(np.asarray(values, np.float32))
        self.weights[name] = np.asarray(changed, np.float32)
        return name

    def integers(self, name, values):
        self.weights[name] = np.asarray(values, np.int64)
        return name

    def weight(self, name, *shape, scale=1.0):
        return self.constant(name, self._random.standard_normal(shape) * scale)

    def linear(self, place, x, inputs, outputs):
        gain = 400 if place == self._loud else 1
        weight = self.weight(f"{place}/weight", inputs, outputs, scale=gain * inputs**-0.5)
        if self._int8:
            step = np.abs(self.weights[weight]).max() / 127
            self.weights[weight] = np.round(self.weights[weight] / step).astype(np.int8)
            weight = self.op(
                place, "DequantizeLinear", weight, self.constant(f"{place}/step", step)
            )
        bias = self.weight(f"{place}/bias", outputs, scale=0.1)
        return self.op(place, "Add", self.op(place, "MatMul", x, weight), bias)

    def heads(self, place, x, perm):
        shape = self.integers(f"{place}/shape", [0, 0, HEADS, WIDTH // HEADS])
        split = self.op(place, "Reshape", self.linear(place, x, WIDTH, WIDTH), shape)
        return self.op(place, "Transpose", split, perm=perm)

    def attention(self, layer, x, mask):
        query = self.heads(f"{layer}/q", x, [0, 2, 1, 3])
        key = self.heads(f"{layer}/k", x, [0, 2, 3, 1])
        values = self.heads(f"{layer}/v", x, [0, 2, 1, 3])
        place = f"{layer}/scores"
        scale = self.constant(f"{place}/scale", (WIDTH // HEADS) ** -0.5)
        scores = self.op(place, "Mul", self.op(place, "MatMul", query, key), scale)
        shares = self.op(place, "Softmax", self.op(place, "Add", scores, mask), axis=-1)
        place = f"{layer}/mix"
        mixed = self.op(place, "MatMul", shares, values)
        mixed = self.op(place, "Transpose", mixed, perm=[0, 2, 1, 3])
        mixed = self.op(place, "Reshape", mixed, self.integers(f"{place}/shape", [0, 0, WIDTH]))
        out = self.linear(f"{layer}/out", mixed, WIDTH, WIDTH)
        return self.norm(f"{layer}/norm1", self.op(f"{layer}/skip1", "Add", x, out))

    def feed_forward(self, layer, x):
        wide = self.op(f"{layer}/act", "Tanh", self.linear(f"{layer}/up", x, WIDTH, 2 * WIDTH))
        out = self.linear(f"{layer}/down", wide, 2 * WIDTH, WIDTH)
        return self.norm(f"{layer}/norm2", self.op(f"{layer}/skip2", "Add", x, out))

    def norm(self, place, x):
        gain = self.constant(f"{place}/gain", 1 + 0.1 * self._random.standard_normal(WIDTH))
        bias = self.weight(f"{place}/bias", WIDTH, scale=0.1)
        if self._norm == "fused":
            return self.op(place, "LayerNormalization", x, gain, bias)
        last = self.integers(f"{place}/axes", [-1])
        centred = self.op(place, "Sub", x, self.op(f"{place}/mean", "ReduceMean", x, last))
        squares = self.op(f"{place}/square", "Mul", centred, centred)
        if self._norm == "half_squares":
            squares = self.op(f"{place}/to_half", "Cast", squares, to=TensorProto.FLOAT16)
            squares = self.op(f"{place}/to_float", "Cast", squares, to=TensorProto.FLOAT)
        variance = self.op(f"{place}/variance", "ReduceMean", squares, last)
        variance = self.op(f"{place}/eps", "Add", variance, self.constant(f"{place}/eps", 1e-5))
        unit = self.op(place, "Div", centred, self.op(place, "Sqrt", variance))
        return self.op(place, "Add", self.op(place, "Mul", unit, gain), bias)

    def node(self, name):
        return next(node for node in self.nodes if node.name == name)

    def drop(self, name, keep=0):
        """Leave a node out: its readers get its input `keep` instead."""
        dropped = self.node(name)
        self.nodes.remove(dropped)
        for node in self.nodes:
            node.input[:] = [dropped.input[keep] if t in dropped.output else t for t in node.input]
        return self

    def insert_after(self, name, place, op_type, *inputs, **attributes):
        earlier = self.node(name)
        self.op(place, op_type, f"/{place}/{op_type}_in", *inputs, **attributes)
        added = self.nodes.pop()
        added.output[0], earlier.output[0] = earlier.output[0], added.input[0]
        self.nodes.insert(self.nodes.index(earlier) + 1, added)
        return self

    def save(self, path):
        inputs = [value(n, np.int64, ["batch", "length"]) for n in ("input_ids", "attention_mask")]
        outputs = [value("logits", np.float32)]
        return save_graph(path, self.nodes, inputs, outputs, self.weights)


def renumber(path, seed=0):
    """Shuffle the nodes, and give inner tensors the numbered names that another graph uses too."""
    model, random = onnx.load(path), np.random.default_rng(seed)
    graph = model.graph
    inner = [t.name for t in graph.initializer] + [t for n in graph.node for t in n.output]
    inner = [name for name in inner if name not in {output.name for output in graph.output}]
    names = dict(zip(inner, (f"t{n}" for n in random.permutation(len(inner))), strict=True))
    for tensor in graph.initializer:
        tensor.name = names[tensor.name]
    nodes = [graph.node[int(index)] for index in random.permutation(len(graph.node))]
    for node in [*nodes, *(inner for n in nodes for a in n.attribute for inner in a.g.node)]:
        node.input[:] = [names.get(name, name) for name in node.input]
        node.output[:] = [names.get(name, name) for name in node.output]
    model.graph.CopyFrom(
        helper.make_graph(nodes, "renumbered", graph.input, graph.output, graph.initializer)
    )
    onnx.save(model, path)
    return path


def record(baseline, path="reference.npz"):
    """A reference from a sound graph. One case is padded, and one alone holds token 0."""
    session = onnxruntime.InferenceSession(str(baseline), providers=["CPUExecutionProvider"])
    random, arrays = np.random.default_rng(1), {}
    for case, shape in {"single": (1, 8), "padded": (6, 12), "long": (8, 40)}.items():
        ids, mask = random.integers(1, VOCABULARY, shape), np.ones(shape, np.int64)
        if case == "padded":
            mask[1::2, 5:] = 0
        if case == "long":
            ids[:, 0] = 0
        feed = {"input_ids": ids, "attention_mask": mask}
        for name, values in {**feed, "logits": session.run(None, feed)[0]}.items():
            arrays[f"{case}_{name}"] = values
    np.savez(path, **arrays)
    return Path(path)


def plant_in_a_matmul(sound, faulty, seed):
    """Corrupt the weight of a random MatMul in one of three ways. Returns the node's name."""
    model, random = onnx.load(sound), np.random.default_rng(seed)
    weights = {tensor.name: tensor for tensor in model.graph.initializer}
    nodes = [n for n in model.graph.node if n.op_type == "MatMul" and n.input[1] in weights]
    node = nodes[random.integers(len(nodes))]
    values = numpy_helper.to_array(weights[node.input[1]])
    corrupted = (
        values * 1.5,
        values + random.standard_normal(values.shape, np.float32) * values.std() / 3,
        np.roll(values, 1, axis=0),
    )[seed % 3]
    weights[node.input[1]].CopyFrom(numpy_helper.from_array(corrupted, node.input[1]))
    onnx.save(model, faulty)
    return node.name
