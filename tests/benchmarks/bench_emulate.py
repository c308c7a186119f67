"""An emulated check of MiniLM, beside the bare runtime under the same emulator."""

import os
import sys

from measure import Result, cost

from edgeproof.backends.options import FOLDER_VARIABLE, emulator_folder
from edgeproof.backends.registry import BACKENDS
from edgeproof.running import emulator
from flows.models.feeds import SENTENCES
from support.steps import REPO, command

CPU = "cortex-a76"
EXPORT = """
import sys, torch, transformers
from edgeproof import record_reference

name = "sentence-transformers/all-MiniLM-L6-v2"
model = transformers.AutoModel.from_pretrained(name)
tokenizer = transformers.AutoTokenizer.from_pretrained(name)
texts = open(sys.argv[1], encoding="utf-8").read().splitlines()[:50]
cases = {f"t{n}": dict(tokenizer(text, return_tensors="pt")) for n, text in enumerate(texts)}
record_reference(model, cases, "reference.npz")
names = {"output_names": ["last_hidden_state", "pooler_output"]}
axes = {key: {1: "length"} for key in cases["t0"]}
torch.onnx.export(model, (), "model.onnx", kwargs=cases["t0"], dynamic_shapes=axes, **names)
"""
BARE_LOOP = """
import numpy as np, onnxruntime
(options := onnxruntime.SessionOptions()).intra_op_num_threads = 1
session, arrays = onnxruntime.InferenceSession("model.onnx", options), np.load("reference.npz")
for n in range(50):
    hidden, _ = session.run(None, {x.name: arrays[f"t{n}_{x.name}"] for x in session.get_inputs()})
    assert np.allclose(hidden, arrays[f"t{n}_last_hidden_state"], atol=1e-3)
"""


def run(folder):
    cost([sys.executable, "-c", EXPORT, SENTENCES], folder, env={"PYTHONPATH": str(REPO / "lib")})
    place = emulator_folder(REPO)
    python, env = emulator.Emulator(place, CPU, BACKENDS["onnx"]).python(dict(os.environ))
    bare = cost([*python, "-c", BARE_LOOP], folder, env=env)
    flags = "--graph=model.onnx", "--reference=reference.npz", f"--emulate={CPU}", "--threads=1"
    shared = {FOLDER_VARIABLE: str(place)}
    ours = cost(command("check_graph.py", *flags), folder, env=shared)
    yield Result("An emulated check, time / bare loop", ours.wall_s, bare.wall_s, "s", "<=", 1.5)
