"""The int8 graph that qualify chooses for MiniLM, beside onnxruntime's plain quantize_dynamic."""

import onnx
from measure import Result, cost
from onnxruntime.quantization import quantize_dynamic

from edgeproof.graphs import read_graph
from edgeproof.running.references import open_reference
from edgeproof.runtimes.options import RunOptions
from edgeproof.steps.step import Step
from flows.models import variants
from flows.models.cost import measure_cost
from support.steps import command, make_command, read_report


def run(root):
    cost(make_command("qualify", "VARIANT=int8", "THREADS=1"), root)
    (report,) = root.glob("results/*/qualify.json")
    floats, ours = read_report(report)["variants"]
    model, plain = onnx.load(report.parent / floats["graph"]), root / "plain.onnx"
    del model.graph.value_info[:]
    quantize_dynamic(model, plain)
    reference = report.parent / "qualify_onnx" / "reference.npz"
    files = f"--graph={plain}", f"--reference={reference}", "--report=plain.json"
    cost(command("check_graph.py", *files, "--precision=int8"), root, expect=None)
    checked, graph = read_report(root / "plain.json"), read_graph(plain)
    cases = open_reference(Step("bench", None, root), reference, graph)
    peer = {"precision": "int8", "recipe": "quantize_dynamic", **checked["edgeproof"]}
    peer |= variants.measures(checked) | measure_cost(graph, cases, RunOptions(), root / "log")
    print("\n".join(variants.as_text([floats, ours, peer])), "\n")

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
