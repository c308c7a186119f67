"""The prefill check on the default model and records, beside a bare CompiledModel loop."""

import json
import math
import os
import shutil
import sys
from pathlib import Path

from measure import LAST_RELEASE, Result, cost, released_kit

from edgeproof import machine
from flows.models import DEFAULT_MODEL
from flows.row.recording import SAMPLES
from flows.sources import checkpoints
from flows.sources.weights import Weights
from support.steps import REPO, command, make_command, read_report

LENGTH = 1024
SHORT_LENGTH = 32
# It is lent our NumPy inputs. It has no hashes, no stored results, no head and no controls.
BARE_LOOP = """
import json, sys, numpy as np
from pathlib import Path
from ai_edge_litert import compiled_model as litert
from edgeproof.backends.registry import read_graph
from flows.row.model_io import ModelIO, PrefillShape
graph, folder, threads = Path(sys.argv[1]), Path(sys.argv[2]), int(sys.argv[3])
host, shape = ModelIO(folder), PrefillShape.of(read_graph(graph))
model = litert.CompiledModel.from_file(str(graph), options=litert.Options(
    hardware_accelerators=litert.HardwareAccelerator.CPU,
    cpu_options=litert.CpuOptions(num_threads=threads)))
inputs = {n: model.create_input_buffer_by_name("serving_default", n) for n in shape.inputs}
output = model.create_output_buffer_by_name("serving_default", "hidden")
for row in json.load(open("ref/records_ref.json"))["rows"]:
    if len(row["ids"]) <= shape.length:
        for name, values in host.feed(shape, [row["ids"]]).items():
            inputs[name].write(values)
        model.run_by_name("serving_default", inputs, {"hidden": output})
        hidden = output.read(shape.length * shape.width, np.float32).reshape(shape.length, -1)
        expected = np.load(f"ref/npz/{row['id']}__text.npz")["last_hidden"]
        assert np.abs(hidden[: len(expected)] - expected).max() < 0.1
"""


# With the model loaded and its first call made, the seconds for each record in turn.
BARE_PASS = """
import json, sys, time, torch, transformers
model = transformers.AutoModelForCausalLM.from_pretrained(
    sys.argv[1], dtype=torch.float32, attn_implementation="eager")
transformers.AutoTokenizer.from_pretrained(sys.argv[1])
rows = json.load(open("ref/records_ref.json"))["rows"]
started = time.perf_counter()
with torch.no_grad():
    for row in rows:
        model(torch.tensor([row["ids"]]), use_cache=False, logits_to_keep=1)
open("seconds", "w").write(str(time.perf_counter() - started))
"""


def recording(folder, model):
    """Start-up is what the bare program takes outside its loop."""
    folder.mkdir()
    ours = cost(command("record_rows.py", f"--length={LENGTH}"), folder)
    bare = cost([sys.executable, "-c", BARE_PASS, model], folder)
    loop = float((folder / "seconds").read_text())
    name = "Recording, time / bare PyTorch pass"
    return Result(name, ours.wall_s - (bare.wall_s - loop), loop, "s", "<=", 1.5)


def second_checkpoint(folder, model):
    first = cost(command("export_row.py", f"--length={LENGTH}"), folder)
    tuned = Path(shutil.copytree(model, folder / "tuned"))
    with (tuned / "model.safetensors").open("r+b") as weights:
        weights.seek(-2, os.SEEK_END)
        weights.write(b"\x80\x3f")
    cost(command("record_rows.py", f"--length={LENGTH}", "--model=tuned"), folder)
    second = cost(command("export_row.py", f"--length={LENGTH}", "--model=tuned"), folder)
    name = "Export of a second checkpoint, speed-up on the first"
    return Result(name, second.wall_s, first.wall_s, "s", ">=", 5)


def check(folder, graph, *flags):
    shutil.rmtree(folder / "cache" / "rows", ignore_errors=True)
    return cost(command("check_row.py", "--tflite", graph, *flags), folder)


def released_check(folder):
    """Of the same graph and reference, which the release reads too."""
    graph = read_report(folder / f"results/cpu_check_L{LENGTH}.json")["tflite"]
    shutil.rmtree(folder / "cache" / "rows")
    script = released_kit(folder) / "scripts" / "check_row.py"
    return cost([sys.executable, script, "--tflite", graph], folder)


def run(folder):
    model = checkpoints.resolve(DEFAULT_MODEL).folder  # a download is no part of the first run
    target = make_command("cpu-check", f"L={LENGTH}")
    yield recording(folder / "checkpoints", model)
    yield second_checkpoint(folder / "checkpoints", model)
    first = cost(target, folder)
    # The export is the target's largest step, so the target's peak is its own.
    weights = Weights(model)
    weights_mb = sum(4 * math.prod(weights.shape(name)) for name in weights.names) / 1e6
    yield Result(
        "Prefill export, peak memory / fp32 weights", first.peak_mb, weights_mb, "MB", "<", 4.5
    )

    graph = read_report(folder / f"results/cpu_check_L{LENGTH}.json")["tflite"]
    paths = {"PYTHONPATH": f"{REPO / 'lib'}:{REPO / 'scripts'}"}
    bare_loop = [sys.executable, "-c", BARE_LOOP, graph, model, machine.default_threads(8)]
    packed, bare = check(folder, graph), cost(bare_loop, folder, env=paths)
    yield Result("Prefill check, speed-up on a bare loop", packed.wall_s, bare.wall_s, "s", ">=", 5)
    rounds = [(released_check(folder).wall_s, check(folder, graph).wall_s) for _ in range(2)]
    before, now = map(min, zip(*rounds, strict=True))
    yield Result(f"Prefill check, time / {LAST_RELEASE}", now, before, "s", "<=", 1)
    single = check(folder, graph, "--pack=0")
    yield Result(
        "Prefill check with PACK=0, time / bare loop", single.wall_s, bare.wall_s, "s", "<=", 1.25
    )
    yield growth(folder / "growth")


def growth(folder):
    folder.mkdir()
    texts = [json.loads(line)["text"] for line in SAMPLES.read_text("utf-8").splitlines()]
    peaks = []
    for times in (1, 10):
        lines = [json.dumps(f"{n} {text[:40]}") for n in range(times) for text in texts]
        Path(folder, "texts.jsonl").write_text("\n".join(lines))
        cost(make_command("cpu-check", f"L={SHORT_LENGTH}", "RECORDS=texts.jsonl"), folder)
        graph = read_report(folder / f"results/cpu_check_L{SHORT_LENGTH}.json")["tflite"]
        peaks.append(check(folder, graph).peak_mb)
    return Result("Prefill check, memory at 10x records", peaks[1], peaks[0], "MB", "<=", 1.1)
