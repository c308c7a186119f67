"""How a language model's graph takes its tokens and carries its KV cache, read from the graph."""

import re
from collections.abc import Collection, Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from edgeproof.errors import StepError
from edgeproof.graphs import LITERT_SUFFIXES, Graph, Tensor, read_graph
from edgeproof.storage import strict_json
from edgeproof.storage.files import existing_file

GENAI_CONFIG = "genai_config.json"
_PACKAGE_FILES = (
    GENAI_CONFIG, "config.json", "tokenizer.json", "tokenizer.model", "tokenizer_config.json",
    "special_tokens_map.json", "added_tokens.json", "vocab.json", "merges.txt",
    "chat_template.jinja",
)  # fmt: skip
_KINDS = {
    "k": "key",
    "key": "key",
    "keys": "key",
    "v": "value",
    "value": "value",
    "values": "value",
}
_ROLES = {
    "tokens": ("tokens", "input_ids"),
    "positions": ("input_pos", "position_ids", "cache_position"),
    "mask": ("mask", "attention_mask"),
    "branch": ("use_cache_branch",),
}
# Of exporters that write the prompt's graph and the step's graph to two files.
_PREFILL_BESIDE = {"decode": "prefill", "decoder_with_past_model": "decoder_model"}


@dataclass(frozen=True)
class CacheTensor:
    layer: int
    kind: str
    input: str
    output: str
    shape: tuple[int, ...]  # empty, if it grows


@dataclass(frozen=True)
class Layout:
    roles: Mapping[str, str]  # input -> what it takes, of `_ROLES`
    logits: str
    cache: tuple[CacheTensor, ...]
    slots: int | None = None  # None if the cache grows
    prefills: Mapping[str, int] = field(default_factory=dict)  # signature -> its tokens
    prefill_file: str | None = None  # where the graph itself takes one token only

    def describe(self) -> dict[str, Any]:
        return dict(strict_json.plain(asdict(self)))

    @classmethod
    def of(cls, described: Mapping[str, Any]) -> "Layout":
        cache = (CacheTensor(**{**t, "shape": tuple(t["shape"])}) for t in described["cache"])
        return cls(**{**described, "cache": tuple(cache)})


@dataclass(frozen=True)
class Decoder:
    graph: Graph
    layout: Layout
    package: tuple[Path, ...] = ()  # the files beside it that an engine reads
    unchecked: tuple[str, ...] = ()
    positions: int | None = None  # the most that its config allows

    @property
    def files(self) -> tuple[Path, ...]:
        return *self.graph.files, *self.package


def cache_tensors(names: Collection[str]) -> dict[tuple[int, str], str]:
    """By layer and kind. Of two names for one place the last stands, and the other is left over."""
    found = {}
    for name in names:
        words = re.findall(r"[a-z]+|\d{1,6}", name.lower().replace("key_values", ""))
        layers, kinds = [w for w in words if w.isdecimal()], [w for w in words if w in _KINDS]
        if len(layers) == len(kinds) == 1 and {"cache", "past", "present", "kv"} & set(words):
            found[int(layers[0]), _KINDS[kinds[0]]] = name
    return dict(sorted(found.items()))


def has_cache(graph: Graph) -> bool:
    return bool(cache_tensors(graph.inputs).keys() & cache_tensors(graph.outputs).keys())


def read_decoder(path: Path) -> Decoder:
    """`path` is the graph, or the folder of an onnxruntime-genai model."""
    if path.is_dir():
        existing_file(path / GENAI_CONFIG, "Give the graph's own file.")
        path /= str(_genai_config(path).get("decoder", {}).get("filename", "model.onnx"))
    return _litert(path) if path.suffix.lower() in LITERT_SUFFIXES else _onnx(read_graph(path))


def _refusal(path: Path, cause: str, tensors: Mapping[str, Any]) -> StepError:
    others = [name for name in tensors if name not in cache_tensors(tensors).values()]
    found = [
        *others[:12],
        *[f"{len(tensors) - len(others)} cache tensors"] * (others != [*tensors]),
    ]
    return StepError(
        f"{path}: its KV cache is not understood: {cause} (found: {', '.join(found) or 'none'}). "
        "docs/decode.md lists those that are. Any other graph needs a REFERENCE, and `make check`."
    )


def input_roles(path: Path, inputs: Mapping[str, Tensor]) -> dict[str, str]:
    cache = cache_tensors(inputs).values()
    roles = {name: role for role, names in _ROLES.items() for name in names if name in inputs}
    if "tokens" not in roles.values():
        raise _refusal(path, "no input takes token ids", inputs)
    known = {*roles, *cache, *(name for name, tensor in inputs.items() if tensor.optional)}
    if unknown := [name for name in inputs if name not in known]:
        raise _refusal(path, f"nothing says what the input {unknown[0]} takes", inputs)
    if odd := [name for name in cache if inputs[name].dtype not in ("float32", "float16")]:
        raise _refusal(path, f"{odd[0]} is {inputs[odd[0]].dtype}, not float32 or float16", inputs)
    return roles


def _paired(graph: Graph) -> tuple[str, list[CacheTensor], list[str]]:
    """The logits, the cache, and the outputs that are neither."""
    ins, outs = cache_tensors(graph.inputs), cache_tensors(graph.outputs)
    if not ins:
        raise _refusal(graph.path, "no input holds past keys and values", graph.inputs)
    if lone := sorted(ins.keys() ^ outs.keys()):
        name = ins.get(lone[0]) or outs[lone[0]]
        raise _refusal(graph.path, f"{name} is not both taken and given back", graph.outputs)
    others = [name for name in graph.outputs if name not in outs.values()]
    if not (logits := [name for name in others if "logits" in name.lower() or len(others) == 1]):
        raise _refusal(graph.path, "no output holds logits", graph.outputs)
    cache = [CacheTensor(*place, ins[place], outs[place], ()) for place in ins]
    return logits[0], cache, [f"output {name}" for name in others if name != logits[0]]


def _litert(path: Path) -> Decoder:
    from edgeproof.graphs.tflite_file import read_signatures

    signatures = read_signatures(path)

    def sizes(tensor: Tensor) -> tuple[int, ...]:
        return tuple(n for n in tensor.shape or () if isinstance(n, int))

    def cache_shapes(name: str) -> list[tuple[int, ...]]:
        inputs = signatures[name][0]
        return [sizes(inputs[tensor]) for tensor in cache_tensors(inputs).values()]

    if not (decodes := [name for name in signatures if name.startswith("decode")]):
        raise _refusal(path, "it has no decode signature", signatures)
    graph = read_graph(path, decode := max(decodes, key=cache_shapes))
    roles = input_roles(path, graph.inputs)
    logits, cache, unchecked = _paired(graph)
    if any("?" in (tensor.shape or ()) for tensor in graph.inputs.values()):
        raise _refusal(path, "its inputs have no fixed sizes", graph.inputs)
    cache = [replace(tensor, shape=sizes(graph.inputs[tensor.input])) for tensor in cache]
    masks = [sizes(graph.inputs[name])[-1] for name, role in roles.items() if role == "mask"]
    slots = masks[0] if masks else max(cache[0].shape)
    if short := [tensor.input for tensor in cache if slots not in tensor.shape]:
        raise _refusal(path, f"{short[0]} has not the {slots} slots of the others", graph.inputs)

    prefills: dict[str, int] = {}
    for name, (inputs, outputs) in signatures.items():
        alike = inputs.keys() == graph.inputs.keys() and cache_shapes(name) == cache_shapes(decode)
        tokens = next((sizes(inputs[n]) for n in inputs if roles.get(n) == "tokens"), ())
        new_size = tokens[:-1] == (1,) and tokens[1] <= slots and tokens[1] not in prefills.values()
        if name.startswith("prefill") and alike and new_size:
            prefills[name] = tokens[1]
            if others := outputs.keys() ^ {tensor.output for tensor in cache}:
                if not others <= outputs.keys():
                    raise _refusal(path, f"{name} does not give the whole cache back", outputs)
                unchecked += [f"output {output} of {name}" for output in sorted(others)]
        elif name != decode:
            unchecked.append(f"signature {name}")
    if not prefills:
        raise _refusal(path, f"no prefill signature fits the cache of {decode}", signatures)
    return Decoder(
        graph, Layout(roles, logits, tuple(cache), slots, prefills), (), tuple(unchecked)
    )


def _genai_config(folder: Path) -> dict[str, Any]:
    if not (path := folder / GENAI_CONFIG).is_file():
        return {}
    model = strict_json.field(strict_json.read(path), "model", dict, path)
    strict_json.field(model, "decoder", dict, path)
    return model


def _number(size: int | str) -> int | None:
    return int(size) if str(size).isdecimal() else None


def _onnx(graph: Graph) -> Decoder:
    path, folder = graph.path, graph.path.parent
    roles = input_roles(path, graph.inputs)
    logits, cache, unchecked = _paired(graph)
    if fused := [name for name in graph.operators if re.match("QLinear|QAttention|QGemm", name)]:
        cause = f"{fused[0]} rounds its inputs, so no decode can be held to equal its prefill"
        raise _refusal(path, cause, graph.inputs)
    genai = _genai_config(folder)
    stated = genai.get("decoder", {})
    if stated and stated.get("filename", "model.onnx") != path.name:
        unchecked.append(f"the package, whose {GENAI_CONFIG} names another graph")
        package = [folder / GENAI_CONFIG]
    else:
        package = [folder / name for name in _PACKAGE_FILES if genai and (folder / name).is_file()]

    def empty(tensor: CacheTensor) -> CacheTensor:
        shape = [*map(_number, graph.inputs[tensor.input].shape or ())]
        if len(shape) != 4 or shape[2] is not None:
            cause = f"{tensor.input} is not [batch, heads, any length, head size]"
            raise _refusal(path, cause, graph.inputs)
        heads, size = (
            shape[1] or stated.get("num_key_value_heads"),
            shape[3] or stated.get("head_size"),
        )
        if type(heads) is not int or type(size) is not int:
            cause = f"neither {tensor.input} nor a {GENAI_CONFIG} beside it gives the heads' sizes"
            raise _refusal(path, cause, graph.inputs)
        return replace(tensor, shape=(1, heads, 0, size))

    layout = Layout(roles, logits, tuple(map(empty, cache)))
    tokens = next(graph.inputs[name] for name, role in roles.items() if role == "tokens")
    if _number((tokens.shape or ("?",))[-1]):
        prefill = _prefill_beside(graph)
        layout = replace(layout, prefill_file=prefill.path.name)
        constants = {(c.file, c.span): c for c in (*graph.constants, *prefill.constants)}
        files = dict.fromkeys([*graph.external_files, *prefill.files])
        graph = replace(graph, external_files=tuple(files), constants=tuple(constants.values()))
    positions = genai.get("context_length")
    return Decoder(graph, layout, tuple(package), tuple(unchecked), _number(str(positions)))


def _prefill_beside(graph: Graph) -> Graph:
    path = graph.path
    names = [path.name.replace(*pair) for pair in _PREFILL_BESIDE.items() if pair[0] in path.name]
    if not (found := [path.with_name(name) for name in names if path.with_name(name).is_file()]):
        cause = "it takes a fixed number of tokens, and no prefill graph lies beside it"
        raise _refusal(path, cause, graph.inputs)
    prefill = read_graph(found[0])
    input_roles(prefill.path, prefill.inputs)
    if cache_tensors(prefill.outputs).keys() != cache_tensors(graph.inputs).keys():
        raise _refusal(prefill.path, f"it does not give the cache of {path.name}", prefill.outputs)
    return prefill
