"""What a decoder's inputs hold in one call, whatever its runtime and its cache."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from edgeproof.graphs import Graph, Tensor
from edgeproof.graphs.kv_cache import Layout, input_roles
from edgeproof.graphs.settings import SETTING
from edgeproof.storage.arrays import Arrays

GIVEN = "given:"  # before the name of an input that stays the same in every call of a run


@dataclass
class Context:
    """What a run brings beside its tokens."""

    given: Arrays = field(default_factory=dict)
    embeddings: Mapping[int, np.ndarray] = field(default_factory=dict)  # of the tokens that it uses

    @classmethod
    def of(cls, feed: Arrays) -> "Context":
        given = {name.removeprefix(GIVEN): x for name, x in feed.items() if name.startswith(GIVEN)}
        given |= {name: x for name, x in feed.items() if name.startswith(SETTING)}
        ids = feed["embedded_ids"].tolist() if "embeddings" in feed else []
        return cls(given, dict(zip(ids, feed.get("embeddings", ()), strict=True)))

    def embedded(self, tokens: np.ndarray, width: int | str) -> np.ndarray:
        """A token that only fills a place gets zeros."""
        zeros = np.zeros_like(next(iter(self.embeddings.values()), np.zeros(_size(width))))
        rows = [self.embeddings.get(token, zeros) for token in tokens.ravel().tolist()]
        return np.reshape(rows, (*tokens.shape, -1))


def _for_each_row(given: np.ndarray, rows: int) -> np.ndarray:
    return np.repeat(given, rows, 0) if rows > 1 and given.ndim else given


def _size(stated: int | str) -> int:
    return stated if isinstance(stated, int) else 1


def inputs_of_a_call(
    tensors: Mapping[str, Tensor],
    roles: Mapping[str, str],
    context: Context,
    tokens: np.ndarray,
    slot: int,
    columns: np.ndarray,
    real: np.ndarray | None = None,
) -> Arrays:
    """`tokens`, as [row, token], go in from `slot` on. `columns` has the place in the text of each
    key that attention sees, or under 0 for an empty one. `real` says which places of each row are
    no padding."""
    rows, count = tokens.shape
    places = np.arange(slot, slot + count)
    real = np.ones((rows, slot + count), bool) if real is None else real
    seen = (columns >= 0) & (columns < slot + count) & real[:, columns.clip(0, slot + count - 1)]
    feed = {name: _for_each_row(x, rows) for name, x in context.given.items()}
    for name, role in roles.items():
        tensor = tensors[name]
        shape = tensor.shape if tensor.shape is not None else ("rows", "tokens")
        if role == "embeddings":
            values = context.embedded(tokens, shape[-1])
        elif role == "positions":
            values = places if len(shape) == 1 else (real.cumsum(1) - 1).clip(0)[:, slot:]
            values = np.stack([values] * _size(shape[0])) if len(shape) == 3 else values
        elif role == "mask":
            values = seen if len(shape) == 2 else _mask_of_four_axes(seen, columns, places, tensor)
        elif role == "tokens":
            values = tokens[0] if len(shape) == 1 else tokens
        else:
            values = np.full((1,) * len(shape), slot > 0 if role == "branch" else count)
        feed[name] = np.ascontiguousarray(values, tensor.dtype).reshape(values.shape)
    return feed


def _mask_of_four_axes(
    seen: np.ndarray, columns: np.ndarray, places: np.ndarray, tensor: Tensor
) -> np.ndarray:
    """A float one is added to the scores. Padding sees itself, or it would see nothing."""
    visible = (seen[:, None] & (columns <= places[:, None])) | (columns == places[:, None])
    if "float" not in tensor.dtype:
        return visible[:, None]
    # Not -inf, which a graph may multiply by 0.
    return np.where(visible, 0, -1e4 if tensor.dtype == "float16" else -1e30)[:, None]


def first_call(layout: Layout, graph: Graph, tokens: np.ndarray, context: Context) -> Arrays:
    """The feed that puts those tokens into the empty cache of a decoder, or of its prefill."""
    inputs = graph.inputs
    roles = input_roles(graph.path, inputs) if layout.prefill_file else layout.roles
    columns = np.arange(layout.slots or len(tokens))
    empty = {
        t.input: np.zeros(t.shape, inputs[t.input].dtype) for t in layout.cache if t.input in inputs
    }
    return empty | inputs_of_a_call(inputs, roles, context, tokens[None], 0, columns)
