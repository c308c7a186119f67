"""How a language model's graph takes its tokens and carries its state, read from the graph."""

import re
from collections.abc import Collection, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from edgeproof.errors import StepError
from edgeproof.graphs import Graph, Tensor
from edgeproof.storage import strict_json

_KINDS = {
    **dict.fromkeys(("k", "key", "keys"), "key"),
    **dict.fromkeys(("v", "value", "values"), "value"),
    **dict.fromkeys(("recurrent", "ssm", "rnn", "lstm", "gru"), "recurrent"),
    "conv": "conv",
}
_OF_STATE = {"cache", "past", "present", "kv", "state", "states"}
ROLES = {
    "tokens": ("tokens", "input_ids", "decoder_input_ids"),
    "embeddings": ("inputs_embeds", "input_embeds", "embeddings"),
    "positions": ("input_pos", "position_ids", "cache_position"),
    "mask": ("mask", "attention_mask"),
    "branch": ("use_cache_branch",),
    "kept logits": ("num_logits_to_keep", "logits_to_keep"),
}
INTEGER_TYPES = ("int8", "uint8")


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
    roles: Mapping[str, str]  # input -> what it takes, of `ROLES`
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
    engine: str | None = None  # the distribution that runs its whole package; None for a bare graph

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
    reads = not graph.inputs.keys().isdisjoint(ROLES["tokens"] + ROLES["embeddings"])
    return any(reads or kind in ("key", "value") for _, kind in carried)


def cache_refusal(path: Path, cause: str, tensors: Mapping[str, Any]) -> StepError:
    others = [name for name in tensors if name not in cache_tensors(tensors).values()]
    listed = others[:12]
    if cache_count := len(tensors) - len(others):
        listed.append(f"{cache_count} cache tensors")
    return StepError(
        f"{path}: its KV cache is not understood: {cause} (found: {', '.join(listed) or 'none'}). "
        "docs/decode.md lists those that are. Any other graph needs a REFERENCE, and `make check`."
    )


def input_roles(
    path: Path, inputs: Mapping[str, Tensor], given: Collection[str] = ()
) -> dict[str, str]:
    cache = cache_tensors(inputs).values()
    roles = {name: role for role, names in ROLES.items() for name in names if name in inputs}
    if {"tokens", "embeddings"}.isdisjoint(roles.values()):
        raise cache_refusal(path, "no input takes token ids or their embeddings", inputs)
    known = {*roles, *cache, *given, *(name for name, tensor in inputs.items() if tensor.optional)}
    if unknown := [name for name in inputs if name not in known]:
        raise cache_refusal(path, f"nothing says what the input {unknown[0]} takes", inputs)
    types = ("float32", "float16", *INTEGER_TYPES)
    if odd := [name for name in cache if inputs[name].dtype not in types]:
        cause = f"{odd[0]} is {inputs[odd[0]].dtype}, not {' or '.join(types)}"
        raise cache_refusal(path, cause, inputs)
    masks = (name for name, role in roles.items() if role == "mask")
    if odd := [name for name in masks if len(inputs[name].shape or "BT") not in (2, 4)]:
        raise cache_refusal(path, f"{odd[0]} has neither two axes nor four", inputs)
    return roles


def token_sizes(inputs: Mapping[str, Tensor], roles: Mapping[str, str]) -> tuple[Any, Any]:
    """The batch's and the call's, of the input that takes the text."""
    name = next(name for name in inputs if roles.get(name) in ("tokens", "embeddings"))
    shape = inputs[name].shape or ("?", "?", "?")
    sizes = shape[:-1] if roles[name] == "embeddings" else shape[-2:]
    return fixed_size(sizes[0]) if len(sizes) > 1 else 1, fixed_size(sizes[-1])


def paired_cache(graph: Graph) -> tuple[str, list[CacheTensor], list[str]]:
    """The logits, the cache, and the outputs that are neither."""
    ins, outs = cache_tensors(graph.inputs), cache_tensors(graph.outputs)
    if not ins:
        raise cache_refusal(graph.path, "no input holds past keys and values", graph.inputs)
    if lone := sorted(ins.keys() ^ outs.keys()):
        name = ins.get(lone[0]) or outs[lone[0]]
        raise cache_refusal(graph.path, f"{name} is not both taken and given back", graph.outputs)
    others = [name for name in graph.outputs if name not in outs.values()]
    if not (logits := [name for name in others if "logits" in name.lower() or len(others) == 1]):
        raise cache_refusal(graph.path, "no output holds logits", graph.outputs)
    cache = [CacheTensor(*place, ins[place], outs[place]) for place in ins]
    return logits[0], cache, [f"output {name}" for name in others if name != logits[0]]


def fixed_size(size: Any) -> int | None:
    return int(size) if str(size).isdecimal() else None
