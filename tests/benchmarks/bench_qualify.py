"""qualify on MiniLM, beside the last release and onnxruntime's plain quantize_dynamic."""

import onnx
from measure import LAST_RELEASE, Result, cost, released_make
from onnxruntime.quantization import quantize_dynamic

from edgeproof.backends.options import RunOptions
from edgeproof.backends.registry import read_graph
from edgeproof.running.references import open_reference
from edgeproof.steps.step import Step
from flows.figures.cost import measure_cost
from flows.figures.table import as_text
from flows.figures.variants import Variant, worst_figures
from support.steps import command, make_command, read_report


def run(root):
    (earlier := root / "earlier").mkdir()
    before = cost(released_make(root, "qualify"), earlier)
    now = cost(make_command("qualify"), root)
    yield Result(
        f"`make qualify`, time / {LAST_RELEASE}", now.wall_s, before.wall_s, "s", "<=", 0.8
    )
    (report,) = root.glob("results/*/qualify.json")
    floats, _, ours = read_report(report)["variants"]
    model, plain = onnx.load(report.parent / floats["graph"]), root / "plain.onnx"
    del model.graph.value_info[:]
    quantize_dynamic(model, plain)
    reference = report.parent / "qualify_onnx" / "reference.npz"
    files = f"--graph={plain}", f"--reference={reference}", "--report=plain.json"
    cost(command("check_graph.py", *files, "--precision=int8"), root, expect=None)
    checked, graph = read_report(root / "plain.json"), read_graph(plain)
    cases = open_reference(Step("bench", None, root), reference, graph)
    peer = {"precision": "int8", "recipe": "quantize_dynamic", **checked["edgeproof"]}
    peer |= worst_figures(checked) | {"graph": plain}
    for entry in (floats, ours, peer):  # on one thread
        timed = read_graph(report.parent / entry["graph"])
        entry |= vars(measure_cost(timed, cases, RunOptions(), root / "log"))
    print("\n".join(as_text(list(map(Variant.read, [floats, ours, peer])))), "\n")

    yield Result(
        "MiniLM in int8, speed-up on fp32",
        ours["latency_ms"],
        floats["latency_ms"],
        "ms",
        ">=",
        1.5,
    )
    memory = (entry["peak_memory_bytes"] / 1e6 for entry in (ours, floats))
    yield Result("MiniLM in int8, memory / fp32", *memory, "MB", "<", 1)
    yield Result("MiniLM in int8, 1 - worst cosine / 0.01", 1 - ours["cosine"], 0.01, "", "<=", 1)
