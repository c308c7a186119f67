"""A bundle's README.md: what it is, what was proven and measured, and how to run it."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from edgeproof.errors import StepError
from edgeproof.graphs.sizes import listed
from edgeproof.steps.step import Step
from edgeproof.storage import strict_json
from edgeproof.storage.files import HashedFile
from flows.bundle import app as app_files
from flows.bundle import folder as bundle
from flows.bundle.claims import ScoreClaims
from flows.bundle.evidence import Evidence
from flows.bundle.plain_example import index_of
from flows.figures.cost import BesideFp32
from flows.toolchains.example_code import joined
from flows.toolchains.registry import toolchain_of

Copies = dict[str, HashedFile | bytes]
_SHOWN_TENSORS = 8
_TESTING_IT = """
## Testing it from any language

{index} lists a made-up example: its `inputs`, and the `outputs` that the checked run gave. Each has
a `name`, a `dtype`, a `shape` and a `file` of `count` raw values, little-endian and with the last
axis running fastest.

1. Feed the inputs as they are. Those of an integer graph are quantized already.
2. Compare each output with its file. If the output has `size` values, value `i` of the file belongs
   at place `floor(i * size / count)`. Skip a place whose expected value is NaN.
3. The output is right if its shape is the listed one, and `10 * log10(sum(expected^2) /
   sum((expected - got)^2))` is at least `min_snr_db`."""


def with_app(
    step: Step, app: Path | None, copies: Copies, metadata: dict[str, Any], evidence: Evidence
) -> Copies:
    """Those files, the application's and the README. The task goes into `metadata`."""
    given = {p.name: step.input(p) for p in sorted(app.iterdir()) if p.is_file()} if app else {}
    card = strict_json.read(given.pop(app_files.CARD).path) if app_files.CARD in given else {}
    named = given.pop(app_files.LICENCE_NAME, None)
    metadata.update(
        task=card.get("task") or ("causal language model" if evidence.is_decoder else None),
        longest_input=card.get("longest_input") or _context(metadata),
        licence=(named and named.path.read_text("utf-8")) or None,
    )
    if bundle.README in copies:
        raise StepError(f"a bundle has its own {bundle.README}. Rename the graph's weight file.")
    files: Copies = {**given, **copies}
    lines = list(_lines(metadata, _code(card, metadata, evidence, files)))
    if (index := index_of(metadata["graph_file"])) in files:
        lines.append(_TESTING_IT.format(index=_text(index)))
    text = "\n".join(lines)
    return {**files, bundle.README: f"{text}\n".encode()}


def _context(metadata: Mapping[str, Any]) -> str | None:
    tokens = metadata["claims"].get("context")
    return tokens and f"{tokens} tokens, as far as it was checked"


def _code(card: dict[str, Any], metadata: dict[str, Any], evidence: Evidence, files: Copies) -> str:
    """Empty for a decoder that no engine has run."""
    graph, report = metadata["graph_file"], evidence.document
    toolchain = toolchain_of(Path(graph))
    if not evidence.is_decoder:
        load = toolchain.code_to_load((report.get("graph") or {}).get("signature"))
        use = card.get("code") or app_files.example("run_example", GRAPH=graph)
        if metadata.get("state"):
            use = app_files.example("run_stream", GRAPH=graph, STATE=metadata["state"])
        return joined([load, f"{use.rstrip()}\nprint(answer)"])
    if not report.get("engine"):
        return ""
    chats = report.get("chats") is True
    use = toolchain.code_to_generate(files, graph, int(report["context"]), chats)
    return joined([f"{use}\nprint(answer)"]) if use else ""


def _text(words: Any) -> str:
    """Whatever it holds, Markdown shows it as it is."""
    line = "".join(c if c.isprintable() else " " for c in str(words))
    return re.sub(r"[\\`*\[\]<>|#&~]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", line)


def _lines(metadata: Mapping[str, Any], code: str) -> Iterator[str]:
    source, task = metadata["source"], metadata["task"]
    graphs = [metadata, *filter(None, [metadata.get("second")])]
    precisions = " and ".join(dict.fromkeys(graph["precision"] for graph in graphs))
    yield f"# {_text(source['model'])}, in {_text(precisions)}\n"
    facts = {
        "Task": task,
        "Revision": source["revision"],
        "Licence": metadata["licence"],
        "Longest input": metadata["longest_input"],
    }
    yield "This is a converted model with the evidence that it passed edgeproof's checks. "
    yield f"`{bundle.MANIFEST}` holds the hash of every file, and `edgeproof verify` tests them.\n"
    yield from (f"- {name}: {_text(fact)}" for name, fact in facts.items() if fact)
    for graph in graphs:
        yield from _of_a_graph(graph)
    if whole := metadata.get("whole"):
        yield "\n## Both graphs together\n"
        yield from (f"- {_text(line)}." for line in _of_the_whole(whole))
    yield "\n## Running it\n"
    if code:
        yield "Run this in the bundle's folder. It needs only the packages that it imports.\n"
        yield f"```python\n{code}```"
    else:
        yield "No engine has run this graph. An application carries its cache from call to call."


def _of_a_graph(graph: Mapping[str, Any]) -> Iterator[str]:
    yield f"\n## {_text(graph['graph_file'])}\n"
    said = graph["validation"].split("; ")[1:]
    yield from (f"- {_text(line[:1].upper() + line[1:])}." for line in said)
    yield f"- Operator domains: {_text(', '.join(graph['operator_domains']))}."
    runtime = graph["runtime"]
    yield f"- It passed on {_text(runtime['name'])} {_text(runtime['version'])}."
    if compared := listed(graph["sizes"]):
        yield f"- Sizes compared: {_text(compared)}."
    if refused := listed(graph["sizes"], "refused_by_graph"):
        yield f"- It raises an error at {_text(refused)}."
    if state := graph["state"]:
        yield f"- It ran as a stream, on its own state: {_text(', '.join(state))}."
    if graph["recipe"]:
        yield f"- Recipe: {_text(graph['recipe'])}."
    if beside := BesideFp32.read(graph.get("beside_fp32")):
        yield from (f"- {_text(sentence)}" for sentence in beside.in_words())
    if layers := graph["float_layers"]:
        others = f" and {len(layers) - _SHOWN_TENSORS} more" if layers[_SHOWN_TENSORS:] else ""
        yield f"- Left in float: {_text(', '.join(layers[:_SHOWN_TENSORS]))}{others}."
    yield "\n| Tensor | Side | Type | Shape |\n|---|---|---|---|"
    for side in ("inputs", "outputs"):
        for tensor in graph[side][:_SHOWN_TENSORS]:
            shape = " x ".join(map(str, tensor["shape"] or ()))
            kind = tensor["dtype"]
            if "scale" in tensor:
                kind += f", scale {tensor['scale']:.9g}, zero point {tensor['zero_point']}"
            yield f"| {_text(tensor['name'])} | {side[:-1]} | {kind} | {_text(shape)} |"
        if more := len(graph[side][_SHOWN_TENSORS:]):
            yield f"| {more} more, which the manifest lists | {side[:-1]} | | |"


def _of_the_whole(whole: dict[str, Any]) -> Iterator[str]:
    if "transcripts" in whole:
        yield "{same_transcripts} of {transcripts} greedy outputs are PyTorch's".format(**whole)
        yield f"Against those, the word error rate is {whole['word_error_rate']:.2f}%"
    if whole.get("utterance_ms"):
        yield f"A whole output took {whole['utterance_ms']:.0f} ms, for the middle input"
    if "picks" in whole:
        yield "{same_picks} of {picks} pictures pick the text that PyTorch picks".format(**whole)
    for score in ScoreClaims.read(whole).in_words():
        yield f"The score is {score}"
