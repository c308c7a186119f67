"""decode-check on the default LiteRT graph, beside a bare loop that makes the same calls."""

import json
import shutil
import sys
from argparse import Namespace

from measure import Result, cost

from edgeproof.backends.registry import read_decoder
from edgeproof.storage.arrays import ArrayFile
from flows.decode import answers, cache, weights
from flows.decode.reference import CHATS, DecodeReference, Plan
from flows.models import DEFAULT_MODEL
from support.steps import command, read_report

BARE_LOOP = """
import sys, numpy as np
from ai_edge_litert import compiled_model as litert
options = litert.Options(
    hardware_accelerators=litert.HardwareAccelerator.CPU,
    cpu_options=litert.CpuOptions(num_threads=2),
)
model = litert.CompiledModel.from_file("model.tflite", options=options)
names = [name for name in model.get_signature_list()["decode"]["inputs"] if "cache" in name]
held, spare = ({n: model.create_input_buffer_by_name("decode", n) for n in names} for _ in "ab")
for buffer in held.values():
    buffer.write(np.zeros(np.prod(buffer.get_tensor_details()["shape"]), "f4"))
for signature, size, calls in ("prefill_128", 128, sys.argv[1]), ("decode", 1, sys.argv[2]):
    given = "tokens", "input_pos", "mask"
    ins = {n: model.create_input_buffer_by_name(signature, n) for n in given}
    outs = {"logits": model.create_output_buffer_by_name("decode", "logits")} if size == 1 else {}
    for call in range(int(calls)):
        positions = np.arange(size, dtype="i4") + call * size % 1024
        ins["tokens"].write(positions + 100)
        ins["input_pos"].write(positions)
        ins["mask"].write(np.where(np.arange(1024) <= positions[:, None], 0, -1e4).astype("f4"))
        model.run_by_name(signature, ins | held, outs | spare)
        held, spare = spare, held
        for logits in outs.values():
            logits.read(49152, np.float32).argmax()
"""


def calls_of(report, decoder, reference):
    """The numbers of prefill and of decode calls that the check made."""
    planned = list(cache.scenarios(reference.long_text, reference.windows, decoder.layout))
    feeds = [scenario.run(reference).feed() for scenario in planned]
    work = weights.TokenWork(decoder.graph, reference)
    for case in report["cases"]:
        feeds += [work.feed(case["id"])] * (1 + case["nudged_copies"])
    feeds += (answers.prompt_feed(prompt.ids) for prompt in reference.prompts)
    prefills = reference.context // 128
    decodes = len({position for scenario in planned for position in scenario.scored})
    decodes += (answers.ANSWER_TOKENS - 1) * len(reference.prompts)
    for feed in feeds:
        prefills += sum(-(-count // 128) for decode, count, *_ in feed["calls"] if not decode)
        decodes += feed["scored"].sum()
    return prefills, decodes


def check(root, *flags):
    graph = "--graph", "model.tflite"
    cost(command("record_decode.py", *graph, *flags), root)
    shutil.rmtree(root / "cache" / "rows", ignore_errors=True)
    return cost(
        command("check_decode.py", *graph, *flags, "--threads", 2, "--report", "r.json"), root
    )


def run(root):
    cost(command("export_decode.py", "--output-dir", "."), root)
    # The bare graph: an engine's trial has no peer in a bare loop.
    (root / "model.tflite").write_bytes(read_decoder(root / "model.litertlm").graph.read_section())
    decoder, ours = read_decoder(root / "model.tflite"), check(root)
    assert read_report(root / "r.json")["proof"]["proven"]
    flags = Namespace(
        text_column=None,
        graph=None,
        name=None,
        model=DEFAULT_MODEL,
        records=None,
        context=None,
        steps=None,
        root=root,
    )
    with ArrayFile(Plan.of(flags, decoder).path) as arrays:
        calls = calls_of(read_report(root / "r.json"), decoder, DecodeReference(arrays))
    bare = cost([sys.executable, "-c", BARE_LOOP, *calls], root)
    yield Result("decode-check, time / bare loop", ours.wall_s, bare.wall_s, "s", "<=", 1.1)
    yield Result("decode-check, memory / 1.2 GB", ours.peak_mb, 1200, "MB", "<=", 1)

    chats = [json.loads(line)["messages"] for line in CHATS.read_text("utf-8").splitlines()]
    (root / "many.json").write_text(json.dumps(chats * 10))
    many = check(root, "--records", "many.json")
    yield Result("decode-check, memory at 10x chats", many.peak_mb, ours.peak_mb, "MB", "<=", 1.1)
