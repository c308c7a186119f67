"""A graph's free axes, and the sizes along them that matter to the user."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from edgeproof.errors import StepError
from edgeproof.graphs import Tensor
from edgeproof.graphs.graph import Graph

Bounds = Mapping[str, range]  # by the name of a free axis
Shapes = Mapping[str, Sequence[int]]  # by the name of an input
_LISTED = 5


def parse_bounds(stated: Mapping[str, str], graph: Graph) -> Bounds:
    """Each is one size, or two with `..` between."""
    known = list(dict.fromkeys(name for _, _, name in _free_axes(graph)))
    bounds = {}
    for name, text in stated.items():
        if name not in known:
            raise StepError(
                f"{graph.path} has no free axis {name!r} (found: {', '.join(known) or 'none'}). "
                "Fix SIZES=."
            )
        found = re.fullmatch(r"(\d{1,9})(?:\s*\.\.\s*(\d{1,9}))?", text.strip())
        sizes = range(int(found[1]), int(found[2] or found[1]) + 1) if found else range(0)
        if not sizes or not sizes.start:
            raise StepError(
                f"SIZES gives {name} as {text!r}. Write it as {name}=16..64, or {name}=1."
            )
        bounds[name] = sizes
    return bounds


def free_sizes(graph: Graph, shapes: Shapes) -> dict[str, int] | None:
    """The size of each free axis in those inputs; or None if a fixed axis does not fit."""
    for name, shape in shapes.items():
        if name in graph.inputs and not fits(tuple(shape), graph.inputs[name]):
            return None
    axes = _free_axes(graph)
    return {name: int(shapes[tensor][axis]) for tensor, axis, name in axes if tensor in shapes}


def is_within(sizes: Mapping[str, int], bounds: Bounds) -> bool:
    return all(size in bounds[name] for name, size in sizes.items() if name in bounds)


def _free_axes(graph: Graph) -> list[tuple[str, int, str]]:
    """Each with its input, its place and its name. One with no name is called as `pixels.2`."""
    return [
        (tensor, axis, f"{tensor}.{axis}" if size == "?" else size)
        for tensor, described in graph.inputs.items()
        for axis, size in enumerate(described.shape or ())
        if isinstance(size, str)
    ]


def fits(shape: tuple[int, ...], tensor: Tensor) -> bool:
    if tensor.shape is None:
        return True
    sizes = zip(shape, tensor.shape, strict=False)
    return len(shape) == len(tensor.shape) and all(isinstance(b, str) or a == b for a, b in sizes)


def listed(described: Mapping[str, Any], key: str = "compared") -> str:
    """The sizes under that key of a report's `sizes`, axis by axis."""

    def of_one_axis(sizes: Sequence[int]) -> str:
        if len(sizes) <= _LISTED:
            return ", ".join(map(str, sizes))
        return f"at {len(sizes)} sizes from {sizes[0]} to {sizes[-1]}"

    held = {axis: entry[key] for axis, entry in described.items() if entry.get(key)}
    return "; ".join(f"{axis} {of_one_axis(sizes)}" for axis, sizes in held.items())
