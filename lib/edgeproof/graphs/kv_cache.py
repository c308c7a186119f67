"""How a language model's graph takes its tokens and carries its state, read from the graph."""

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
    **dict.fromkeys(("k", "key", "keys"), "key"),
    **dict.fromkeys(("v", "value", "values"), "value"),
    **dict.fromkeys(("recurrent", "ssm", "rnn", "lstm", "gru"), "recurrent"),
    "conv": "conv",
}
_OF_STATE = {"cache", "past", "present", "kv", "state", "states"}
_ROLES = {
    "tokens": ("tokens", "input_ids", "decoder_input_ids"),
    "embeddings": ("inputs_embeds", "input_embeds", "embeddings"),
    "positions": ("input_pos", "position_ids", "cache_position"),
    "mask": ("mask", "attention_mask"),
    "branch": ("use_cache_branch",),
    "kept logits": ("num_logits_to_keep", "logits_to_keep"),
}
INTEGER_TYPES = ("int8", "uint8")
# Of exporters that write the prompt's graph and the step's graph to two files.
_PREFILL_BESIDE = {"decode": "prefill", "decoder_with_past_model": "decoder_model"}


@dataclass(frozen=True)
class CacheTensor:
    """One tensor of the state that a call gives, and the next one takes."""

    layer: int
    kind: str
    input: str
    output: str
    shape: tuple[int, ...] = ()  # before the first token, for one row
    # How many tokens have a place of their own in it: 0 if it grows, and None if none has, as in
    # a recurrent state.
    slots: int | None = None
    gives_only_new: bool = False  # and the caller writes them into it


@dataclass(frozen=True)
class Layout:
    roles: Mapping[str, str]  # input -> what it takes, of `_ROLES`
    logits: str
    cache: tuple[CacheTensor, ...]
    slots: int | None = None  # the most tokens that it holds, if that is fixed
    prefills: Mapping[str, int] = field(default_factory=dict)  # signature -> its tokens
    prefill_file: str | None = None  # where the graph itself takes one token only
    most_tokens: int | None = None  # in one call
    padding: str | None = None  # of a batch: left, right or none; None if it takes no batch
    wraps: bool = False  # its largest tensors may be rings

    def describe(self) -> dict[str, Any]:
        return dict(strict_json.plain(asdict(self)))

    @classmethod
    def of(cls, described: Mapping[str, Any]) -> "Layout":
        cache = (CacheTensor(**{**t, "shape": tuple(t["shape"])}) for t in described["cache"])
        return cls(**{**described, "cache": tuple(cache)})

    @property
    def takes_embeddings(self) -> bool:
        return "embeddings" in self.roles.values()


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

    @property
    def cache_types(self) -> list[str]:
        return [self.graph.inputs[tensor.input].dtype for tensor in self.layout.cache]


def cache_tensors(names: Collection[str]) -> dict[tuple[int, str], str]:
    """By layer and kind. Of two names for one place the last stands, and the other is left over."""
    found = {}
    for name in names:
        words = re.findall(r"[a-z]+|\d{1,6}", name.lower().replace("key_values", ""))
        layers = [word for word in words if word.isdecimal()]
        kinds = [_KINDS[word] for word in words if word in _KINDS]
        if not kinds and "state" in words and "hidden" not in words:
            kinds = ["recurrent"]
        if len(layers) == len(kinds) == 1 and _OF_STATE.intersection(words):
            found[int(layers[0]), kinds[0]] = name
    return dict(sorted(found.items()))


def has_cache(graph: Graph) -> bool:
    carried = cache_tensors(graph.inputs).keys() & cache_tensors(graph.outputs).keys()
    reads = not graph.inputs.keys().isdisjoint(_ROLES["tokens"] + _ROLES["embeddings"])
    return any(reads or kind in ("key", "value") for _, kind in carried)


def read_decoder(path: Path, given: Collection[str] = ()) -> Decoder:
    """`path` is the graph, or the folder of an onnxruntime-genai model. The inputs that are
    `given` stay the same in every call, as an encoder's outputs do."""
    if path.is_dir():
        existing_file(path / GENAI_CONFIG, "Give the graph's own file.")
        path /= str(_genai_config(path).get("decoder", {}).get("filename", "model.onnx"))
    is_litert = path.suffix.lower() in LITERT_SUFFIXES
    decoder = _litert(path) if is_litert else _onnx(read_graph(path), given)
    if not set(decoder.cache_types).isdisjoint(INTEGER_TYPES):
        rounds_to = decoder.graph.rounds_to | {"int8"}
        graph = replace(decoder.graph, rounds_to=rounds_to, quantizes_activations=True)
        return replace(decoder, graph=graph)
    return decoder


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


def input_roles(
    path: Path, inputs: Mapping[str, Tensor], given: Collection[str] = ()
) -> dict[str, str]:
    cache = cache_tensors(inputs).values()
    roles = {name: role for role, names in _ROLES.items() for name in names if name in inputs}
    if {"tokens", "embeddings"}.isdisjoint(roles.values()):
        raise _refusal(path, "no input takes token ids or their embeddings", inputs)
    known = {*roles, *cache, *given, *(name for name, tensor in inputs.items() if tensor.optional)}
    if unknown := [name for name in inputs if name not in known]:
        raise _refusal(path, f"nothing says what the input {unknown[0]} takes", inputs)
    types = ("float32", "float16", *INTEGER_TYPES)
    if odd := [name for name in cache if inputs[name].dtype not in types]:
        cause = f"{odd[0]} is {inputs[odd[0]].dtype}, not {' or '.join(types)}"
        raise _refusal(path, cause, inputs)
    masks = (name for name, role in roles.items() if role == "mask")
    if odd := [name for name in masks if len(inputs[name].shape or "BT") not in (2, 4)]:
        raise _refusal(path, f"{odd[0]} has neither two axes nor four", inputs)
    return roles


def _token_sizes(inputs: Mapping[str, Tensor], roles: Mapping[str, str]) -> tuple[Any, Any]:
    """The batch's and the call's, of the input that takes the text."""
    name = next(name for name in inputs if roles.get(name) in ("tokens", "embeddings"))
    shape = inputs[name].shape or ("?", "?", "?")
    sizes = shape[:-1] if roles[name] == "embeddings" else shape[-2:]
    return _number(sizes[0]) if len(sizes) > 1 else 1, _number(sizes[-1])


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
    cache = [CacheTensor(*place, ins[place], outs[place]) for place in ins]
    return logits[0], cache, [f"output {name}" for name in others if name != logits[0]]


def _litert(path: Path) -> Decoder:
    from edgeproof.backends.litert.reading import read_signatures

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
    masks = [sizes(graph.inputs[name])[-1] for name, role in roles.items() if role == "mask"]
    slots = masks[0] if masks else max(sizes(graph.inputs[cache[0].input]))
    cache = [replace(t, shape=sizes(graph.inputs[t.input]), slots=slots) for t in cache]
    if short := [tensor.input for tensor in cache if slots not in tensor.shape]:
        raise _refusal(path, f"{short[0]} has not the {slots} slots of the others", graph.inputs)

    prefills: dict[str, int] = {}
    for name, (inputs, outputs) in signatures.items():
        alike = inputs.keys() == graph.inputs.keys() and cache_shapes(name) == cache_shapes(decode)
        rows, tokens = _token_sizes(inputs, roles) if alike else (0, 0)
        new_size = rows == 1 and 0 < (tokens or 0) <= slots and tokens not in prefills.values()
        if name.startswith("prefill") and new_size:
            prefills[name] = tokens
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


def _number(size: Any) -> int | None:
    return int(size) if str(size).isdecimal() else None


def _onnx(graph: Graph, given: Collection[str]) -> Decoder:
    path, folder = graph.path, graph.path.parent
    roles = input_roles(path, graph.inputs, given)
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

    cache = [_sized(tensor, graph, cache, stated) for tensor in cache]
    fixed = [tensor.slots for tensor in cache if tensor.slots]
    grows = any(tensor.slots == 0 for tensor in cache)
    rows, tokens = _token_sizes(graph.inputs, roles)
    layout = Layout(
        roles,
        logits,
        tuple(cache),
        None if grows else max(fixed, default=None),
        most_tokens=min(fixed, default=None),
        wraps=bool(fixed) and "Mod" in graph.operators,
    )
    if rows not in (None, 1):
        raise _refusal(path, f"it takes {rows} rows, and no other number", graph.inputs)
    if tokens and (prefill := _prefill_beside(graph)):
        layout = replace(layout, prefill_file=prefill.path.name)
        constants = {(c.file, c.span): c for c in (*graph.constants, *prefill.constants)}
        files = dict.fromkeys([*graph.external_files, *prefill.files])
        graph = replace(graph, external_files=tuple(files), constants=tuple(constants.values()))
    elif tokens == 1:
        layout = replace(layout, most_tokens=1)
    elif tokens:
        raise _refusal(path, f"it takes {tokens} tokens a call, and never one", graph.inputs)
    if rows is None and not layout.prefill_file:
        layout = replace(layout, padding=_padding(graph, layout))
        unchecked += ["a padded batch"] * (layout.padding == "none" and "mask" in roles.values())
    positions = genai.get("context_length")
    return Decoder(graph, layout, tuple(package), tuple(unchecked), _number(positions))


def _sized(
    tensor: CacheTensor, graph: Graph, cache: list[CacheTensor], stated: Mapping[str, Any]
) -> CacheTensor:
    """A size that the graph leaves open is read from its config."""

    def sizes(name: str) -> list[int | None]:
        return [1, *map(_number, (graph.inputs[name].shape or ())[1:])]

    shape, given = sizes(tensor.input), graph.outputs[tensor.output].shape or ()
    is_attention = tensor.kind in ("key", "value")
    open_axes = [axis for axis in (2, 1, 3) if axis < len(shape) and shape[axis] is None]
    if is_attention and open_axes:
        windowed = stated.get("sliding_window") or {}
        axis, slots = open_axes[0], 0
        shape[axis] = 0
        if tensor.layer in windowed.get("layers", ()):  # its operator evicts, in its own order
            shape[axis], slots = _number(windowed.get("window_size")), None  # type: ignore[assignment]
        elif "sliding" in str((graph.inputs[tensor.input].shape or ())[axis]):
            shape[axis] = None
        for other, key in ((1, "num_key_value_heads"), (3, "head_size")):
            if other in open_axes[1:]:
                shape[other] = _number(stated.get(key))
        tokens = {t.shape[1] for n, t in graph.inputs.items() if n in _ROLES["tokens"] and t.shape}
        only_new = len(given) == len(shape) and given[axis] in tokens - {"?"}
        tensor = replace(tensor, slots=slots, gives_only_new=only_new)
    elif is_attention and len(shape) > 2:
        # Keys may be transposed, and values are not.
        values = (t.input for t in cache if (t.layer, t.kind) == (tensor.layer, "value"))
        own = [size or 0 for size in sizes(next(values, tensor.input))]
        tensor = replace(tensor, slots=max(own[1:3] if len(own) > 3 else own[1:2]))
    if None in shape or len(shape) < 2:
        cause = f"neither {tensor.input} nor a {GENAI_CONFIG} beside it gives all its sizes"
        raise _refusal(graph.path, cause, graph.inputs)
    return replace(tensor, shape=tuple(size or 0 for size in shape))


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
    prefill = read_graph(found[0])
    input_roles(prefill.path, prefill.inputs)
    if cache_tensors(prefill.outputs).keys() != cache_tensors(graph.inputs).keys():
        raise _refusal(prefill.path, f"it does not give the cache of {path.name}", prefill.outputs)
    return prefill
