"""How an ONNX decoder carries its cache, from its tensors and its onnxruntime-genai config."""

import re
from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from edgeproof.backends.onnx.reading import read_onnx
from edgeproof.graphs import Graph
from edgeproof.graphs.kv_cache import (
    ROLES,
    CacheTensor,
    Decoder,
    Layout,
    cache_refusal,
    cache_tensors,
    fixed_size,
    input_roles,
    paired_cache,
    token_sizes,
)
from edgeproof.storage import strict_json
from edgeproof.storage.files import existing_file

GENAI_CONFIG = "genai_config.json"
_PACKAGE_FILES = (
    GENAI_CONFIG, "config.json", "tokenizer.json", "tokenizer.model", "tokenizer_config.json",
    "special_tokens_map.json", "added_tokens.json", "vocab.json", "merges.txt",
    "chat_template.jinja",
)  # fmt: skip
# Of exporters that write the prompt's graph and the step's graph to two files.
_PREFILL_BESIDE = {"decode": "prefill", "decoder_with_past_model": "decoder_model"}
_ROUNDS_ITS_INPUTS = re.compile("QLinear|QAttention|QGemm")


def read_layout(path: Path, given: Collection[str]) -> Decoder:
    if path.is_dir():
        path = _graph_of_a_package(path)
    graph = read_onnx(path)
    roles = input_roles(path, graph.inputs, given)
    logits, cache, unchecked = paired_cache(graph)
    if fused := list(filter(_ROUNDS_ITS_INPUTS.match, graph.operators)):
        cause = f"{fused[0]} rounds its inputs, so no decode can be held to equal its prefill"
        raise cache_refusal(path, cause, graph.inputs)

    config = _genai_config(path.parent)
    stated = config.get("decoder", {})
    package = [path.parent / name for name in _PACKAGE_FILES] if config else []
    if stated and stated.get("filename", "model.onnx") != path.name:
        unchecked.append(f"the package, whose {GENAI_CONFIG} names another graph")
        package = [path.parent / GENAI_CONFIG]

    cache = [_sized(tensor, graph, cache, stated) for tensor in cache]
    graph, layout = _with_its_calls(graph, _layout(graph, roles, logits, cache))
    if layout.padding == "none" and "mask" in roles.values():
        unchecked.append("a padded batch")
    return Decoder(
        graph,
        layout,
        tuple(filter(Path.is_file, package)),
        tuple(unchecked),
        positions=fixed_size(config.get("context_length")),
        engine="onnxruntime-genai" if config else None,
    )


def _graph_of_a_package(folder: Path) -> Path:
    existing_file(folder / GENAI_CONFIG, "Give the graph's own file.")
    name = _genai_config(folder).get("decoder", {}).get("filename", "model.onnx")
    return existing_file(folder / str(name))


def _genai_config(folder: Path) -> dict[str, Any]:
    if not (path := folder / GENAI_CONFIG).is_file():
        return {}
    model = strict_json.field(strict_json.read(path), "model", dict, path)
    strict_json.field(model, "decoder", dict, path)
    return model


def _layout(
    graph: Graph, roles: Mapping[str, str], logits: str, cache: list[CacheTensor]
) -> Layout:
    fixed_slots = [tensor.slots for tensor in cache if tensor.slots]
    grows = any(tensor.slots == 0 for tensor in cache)
    return Layout(
        roles,
        logits,
        tuple(cache),
        slots=None if grows else max(fixed_slots, default=None),
        most_tokens=min(fixed_slots, default=None),
        wraps=bool(fixed_slots) and "Mod" in graph.operators,
    )


def _with_its_calls(graph: Graph, layout: Layout) -> tuple[Graph, Layout]:
    """Add how many rows and tokens a call takes, and the prefill's file if it has its own."""
    rows, tokens = token_sizes(graph.inputs, layout.roles)
    if rows not in (None, 1):
        raise cache_refusal(graph.path, f"it takes {rows} rows, and no other number", graph.inputs)
    if tokens and (prefill := _prefill_beside(graph)):
        constants = {(c.file, c.span): c for c in (*graph.constants, *prefill.constants)}
        files = dict.fromkeys([*graph.external_files, *prefill.files])
        both = replace(graph, external_files=tuple(files), constants=tuple(constants.values()))
        return both, replace(layout, prefill_file=prefill.path.name)
    if tokens == 1:
        layout = replace(layout, most_tokens=1)
    elif tokens:
        cause = f"it takes {tokens} tokens a call, and never one"
        raise cache_refusal(graph.path, cause, graph.inputs)
    if rows is None:
        layout = replace(layout, padding=_padding(graph, layout))
    return graph, layout


def _shape_for_one_row(graph: Graph, name: str) -> list[int | None]:
    """With None for each size that the graph leaves open."""
    return [1, *map(fixed_size, (graph.inputs[name].shape or ())[1:])]


def _sized(
    tensor: CacheTensor, graph: Graph, cache: list[CacheTensor], stated: Mapping[str, Any]
) -> CacheTensor:
    shape = _shape_for_one_row(graph, tensor.input)
    if tensor.kind in ("key", "value"):
        if None in shape[1:4]:
            tensor, shape = _growing(tensor, graph, stated)
        elif len(shape) > 2:
            tensor = replace(tensor, slots=_fixed_slots(tensor, graph, cache))
    if None in shape or len(shape) < 2:
        cause = f"neither {tensor.input} nor a {GENAI_CONFIG} beside it gives all its sizes"
        raise cache_refusal(graph.path, cause, graph.inputs)
    return replace(tensor, shape=tuple(size or 0 for size in shape))


def _growing(
    tensor: CacheTensor, graph: Graph, stated: Mapping[str, Any]
) -> tuple[CacheTensor, list[int | None]]:
    """Its first open axis holds the tokens. The config gives the sizes of any other."""
    shape = _shape_for_one_row(graph, tensor.input)
    token_axis, *other_axes = (n for n in (2, 1, 3) if n < len(shape) and shape[n] is None)
    for axis in other_axes:
        shape[axis] = fixed_size(stated.get("num_key_value_heads" if axis == 1 else "head_size"))

    window = stated.get("sliding_window") or {}
    slots: int | None = 0
    if tensor.layer in window.get("layers", ()):  # its operator evicts, in its own order
        shape[token_axis], slots = fixed_size(window.get("window_size")), None
    elif "sliding" not in str((graph.inputs[tensor.input].shape or ())[token_axis]):
        shape[token_axis] = 0

    returned = graph.outputs[tensor.output].shape or ()
    only_new = len(returned) == len(shape) and returned[token_axis] in _lengths_of_a_call(graph)
    return replace(tensor, slots=slots, gives_only_new=only_new), shape


def _lengths_of_a_call(graph: Graph) -> set[int | str]:
    """The sizes, or the names of the sizes, of its tokens' axis."""
    shapes = (graph.inputs[name].shape for name in ROLES["tokens"] if name in graph.inputs)
    return {shape[1] for shape in shapes if shape} - {"?"}


def _fixed_slots(tensor: CacheTensor, graph: Graph, cache: list[CacheTensor]) -> int:
    """Read from the layer's values, as its keys may be transposed."""
    values = (t.input for t in cache if (t.layer, t.kind) == (tensor.layer, "value"))
    sizes = [size or 0 for size in _shape_for_one_row(graph, next(values, tensor.input))]
    return max(sizes[1:3]) if len(sizes) > 3 else sizes[1]


def _padding(graph: Graph, layout: Layout) -> str:
    """On the left where the graph takes each row's positions, and on the right where it does not.

    GroupQueryAttention counts a row's tokens from its start. A state with no slots would take in
    what follows a row's end, and a fixed cache writes all rows at one place.
    """
    ranks = [
        len(graph.inputs[n].shape or "BT") for n, r in layout.roles.items() if r == "positions"
    ]
    shares_positions = ranks == [1]
    if "mask" not in layout.roles.values() or layout.most_tokens or shares_positions:
        return "none"
    if ranks and "GroupQueryAttention" not in graph.operators:
        return "left"
    return "right" if all(t.slots == 0 for t in layout.cache) else "none"


def _prefill_beside(graph: Graph) -> Graph | None:
    path = graph.path
    names = [path.name.replace(*pair) for pair in _PREFILL_BESIDE.items() if pair[0] in path.name]
    if not (found := [path.with_name(name) for name in names if path.with_name(name).is_file()]):
        return None
    prefill = read_onnx(found[0])
    input_roles(prefill.path, prefill.inputs)
    if cache_tensors(prefill.outputs).keys() != cache_tensors(graph.inputs).keys():
        raise cache_refusal(
            prefill.path, f"it does not give the cache of {path.name}", prefill.outputs
        )
    return prefill
