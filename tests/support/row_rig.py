"""A prefill graph of a few operators with its model and reference, built in milliseconds.

The "decoder" is two residual layers on each token, with the rope tables added in; with `leaky`,
every token also sees the row's first, so that records cannot share a row.
"""

import json
from pathlib import Path

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from safetensors.numpy import save_file

from support.graphs import random_values
from support.steps import run_script

WIDTH, VOCABULARY, OPTIONS = 8, 40, [3, 4, 5]
TABLE, HEAD = random_values(VOCABULARY, WIDTH, seed=1), random_values(VOCABULARY, WIDTH, seed=2)
LAYERS = 0.3 * random_values(2, WIDTH, WIDTH, seed=3)
LENGTHS = {"a": 1, "b": 3, "c": 4, "d": 4, "e": 5, "f": 6, "g": 2, "h": 3, "full": 16, "long": 17}


class Tflite:
    def __init__(self):
        self.model = schema.ModelT(version=3, buffers=[schema.BufferT()], operatorCodes=[])
        self.graph = schema.SubGraphT(tensors=[], operators=[], name="main")
        self.model.subgraphs = [self.graph]

    def tensor(self, shape, dtype="float32", data=None, **more):
        buffer = 0
        if data is not None:
            buffer, raw = len(self.model.buffers), np.asarray(data, dtype).tobytes()
            self.model.buffers.append(schema.BufferT(data=np.frombuffer(raw, np.uint8)))
        kind, index = getattr(schema.TensorType, dtype.upper()), len(self.graph.tensors)
        self.graph.tensors.append(
            schema.TensorT(shape=list(shape), type=kind, buffer=buffer, name=f"t{index}", **more)
        )
        return index

    def constant(self, data, dtype="float32"):
        return self.tensor(np.shape(data), dtype, data)

    def op(self, name, inputs, output, options=None):
        code = getattr(schema.BuiltinOperator, name)
        index = len(self.model.operatorCodes)
        self.model.operatorCodes.append(
            schema.OperatorCodeT(deprecatedBuiltinCode=min(code, 127), builtinCode=code, version=1)
        )
        operator = schema.OperatorT(opcodeIndex=index, inputs=inputs, outputs=[output])
        if options:
            operator.builtinOptions = options
            operator.builtinOptionsType = getattr(
                schema.BuiltinOptions, type(options).__name__[:-1]
            )
        self.graph.operators.append(operator)
        return output

    def save(self, path, inputs, outputs):
        self.graph.inputs, self.graph.outputs = list(inputs.values()), list(outputs.values())
        maps = [
            [schema.TensorMapT(name=name, tensorIndex=index) for name, index in side.items()]
            for side in (inputs, outputs)
        ]
        self.model.signatureDefs = [schema.SignatureDefT(*maps, signatureKey="serving_default")]
        builder = flatbuffers.Builder()
        builder.Finish(self.model.Pack(builder), b"TFL3")
        Path(path).write_bytes(builder.Output())
        return Path(path)


def write_graph(path, length=16, layers=LAYERS, leaky=False, undelegated=False, rope=1.0):
    build, shape = Tflite(), (1, length, WIDTH)
    inputs = {name: build.tensor(shape) for name in ("embeds", "cos", "sin")}
    inputs["valid"] = build.tensor((1, length))

    def op(name, *operands, options=None):
        return build.op(name, list(operands), build.tensor(shape), options)

    extra = op("MUL", op("ADD", inputs["cos"], inputs["sin"]), build.constant([rope]))
    if leaky:
        corner, size = (build.constant(x, "int32") for x in ([0, 0, 0], [1, 1, WIDTH]))
        first = build.op("SLICE", [inputs["embeds"], corner, size], build.tensor((1, 1, WIDTH)))
        extra = op("ADD", extra, first)
    if undelegated:
        axis = build.constant([0], "int32")
        extra = op("REVERSE_V2", extra, axis)
    hidden, keep_axes = inputs["embeds"], schema.FullyConnectedOptionsT(keepNumDims=True)
    for weights in layers:
        hidden = op("ADD", hidden, extra)
        mixed = op("FULLY_CONNECTED", hidden, build.constant(weights), -1, options=keep_axes)
        hidden = op("ADD", hidden, mixed)
    return build.save(path, inputs, {"hidden": op("MUL", hidden, build.constant([0.5]))})


def states(ids, leaky=False, rope=1.0):
    """What the graph is meant to compute: the embeddings, then each layer's output."""
    angles = np.outer(np.arange(len(ids)), np.tile(1e4 ** -(np.arange(0, WIDTH, 2) / WIDTH), 2))
    extra = rope * (np.cos(angles) + np.sin(angles)) + (TABLE[ids[0]] if leaky else 0)
    found = [TABLE[ids].astype(np.float64)]
    for weights in LAYERS:
        found.append(found[-1] + extra + (found[-1] + extra) @ weights.T)
    return np.array(found, np.float32)


class Rig:
    def __init__(self, root, lengths=LENGTHS, **kind):
        self.root = root = Path(root)
        self.graph, self.merged = root / "row.tflite", root / "results/cpu_check_L16.json"
        for folder in ("model", "ref/npz", "fixtures"):
            (root / folder).mkdir(parents=True)
        tensors = {"model.embed_tokens.weight": TABLE, "lm_head.weight": HEAD}
        save_file(tensors, root / "model/model.safetensors")
        (root / "model/config.json").write_text('{"model_type": "llama"}')
        write_graph(self.graph, **kind)
        random = np.random.default_rng(0)
        self.ids = {name: random.integers(2, VOCABULARY, n).tolist() for name, n in lengths.items()}
        rows = [self.record(name, ids, **kind) for name, ids in self.ids.items()]
        red = self.record("red_e", [*self.ids["e"][:-1], 0], **kind)
        arm = {"arm_id": "red_e", "base_id": "e", "question_id": "q"}
        self.write("ref/records_ref.json", {"complete": True, "n_runs": len(rows), "rows": rows})
        self.write("ref/records_ref_red.json", {"rows": [red]})
        self.write("fixtures/red_arms.json", {"arms": [arm]})

    def record(self, name, ids, **kind):
        layers = states(ids, **kind)
        np.savez(self.npz(name), last_hidden=layers[-1] / 2, input_ids=ids, hidden_states=layers)
        weights = np.exp(HEAD[OPTIONS] @ (layers[-1, -1] / 2).astype(np.float64))
        probabilities = (weights / weights.sum()).tolist()
        question = {"question_id": "q", "option_token_ids": OPTIONS, "probs": probabilities}
        return {"id": name, "arm": "text", "tokens": len(ids), "ids": ids, "questions": [question]}

    def npz(self, name):
        return self.root / f"ref/npz/{name}__text.npz"

    def write(self, name, document):
        (self.root / name).write_text(json.dumps(document))

    def edit(self, name, change):
        document = json.loads((self.root / name).read_text())
        change(document)
        self.write(name, document)

    @property
    def arguments(self):
        return "--root", self.root, "--tflite", "row.tflite", "--model", self.root / "model"

    def check(self, *more, **options):
        return run_script("check_row.py", *self.arguments, "--threads=1", *more, **options)
