"""How a LiteRT decoder carries its cache: through one decode signature and several prefills."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from edgeproof.backends.litert.reading import read_signatures, read_tflite
from edgeproof.graphs import Graph, Tensor
from edgeproof.graphs.kv_cache import (
    CacheTensor,
    Decoder,
    Layout,
    cache_refusal,
    cache_tensors,
    input_roles,
    paired_cache,
    token_sizes,
)

Signatures = Mapping[str, tuple[dict[str, Tensor], ...]]  # the inputs and the outputs of each


def read_layout(path: Path) -> Decoder:
    signatures = read_signatures(path)
    decodes = [name for name in signatures if name.startswith("decode")]
    if not decodes:
        raise cache_refusal(path, "it has no decode signature", signatures)
    graph = read_tflite(path, max(decodes, key=lambda name: _cache_shapes(signatures[name][0])))
    roles = input_roles(path, graph.inputs)
    logits, cache, unchecked = paired_cache(graph)
    if any("?" in (tensor.shape or ()) for tensor in graph.inputs.values()):
        raise cache_refusal(path, "its inputs have no fixed sizes", graph.inputs)

    slots = _slots(graph, roles, cache)
    cache = [replace(t, shape=_sizes(graph.inputs[t.input]), slots=slots) for t in cache]
    if short := [tensor.input for tensor in cache if slots not in tensor.shape]:
        cause = f"{short[0]} has not the {slots} slots of the others"
        raise cache_refusal(path, cause, graph.inputs)

    prefills = _prefills(graph, signatures, roles, slots)
    for name, (_, outputs) in signatures.items():
        if name in prefills:
            unchecked += _further_outputs(path, name, outputs, cache)
        elif name != graph.signature:
            unchecked.append(f"signature {name}")
    layout = Layout(roles, logits, tuple(cache), slots, prefills)
    engine = "litert-lm-api" if graph.section else None
    return Decoder(graph, layout, unchecked=tuple(unchecked), engine=engine)


def _sizes(tensor: Tensor) -> tuple[int, ...]:
    return tuple(size for size in tensor.shape or () if isinstance(size, int))


def _cache_shapes(inputs: Mapping[str, Tensor]) -> list[tuple[int, ...]]:
    return [_sizes(inputs[name]) for name in cache_tensors(inputs).values()]


def _slots(graph: Graph, roles: Mapping[str, str], cache: list[CacheTensor]) -> int:
    for name, role in roles.items():
        if role == "mask":
            return _sizes(graph.inputs[name])[-1]
    return max(_sizes(graph.inputs[cache[0].input]))


def _prefills(
    decode: Graph, signatures: Signatures, roles: Mapping[str, str], slots: int
) -> dict[str, int]:
    """One for each number of tokens, of those that fill the cache of `decode`."""
    prefills: dict[str, int] = {}
    for name, (inputs, _) in signatures.items():
        if not name.startswith("prefill") or inputs.keys() != decode.inputs.keys():
            continue
        if _cache_shapes(inputs) != _cache_shapes(decode.inputs):
            continue
        rows, tokens = token_sizes(inputs, roles)
        if rows == 1 and 0 < (tokens or 0) <= slots and tokens not in prefills.values():
            prefills[name] = tokens
    if not prefills:
        cause = f"no prefill signature fits the cache of {decode.signature}"
        raise cache_refusal(decode.path, cause, signatures)
    return prefills


def _further_outputs(
    path: Path, prefill: str, outputs: Mapping[str, Tensor], cache: list[CacheTensor]
) -> list[str]:
    carried = {tensor.output for tensor in cache}
    if not carried <= outputs.keys():
        raise cache_refusal(path, f"{prefill} does not give the whole cache back", outputs)
    return [f"output {name} of {prefill}" for name in sorted(outputs.keys() - carried)]
