"""The toolchains, by the names of their backends."""

import os
from collections.abc import Collection
from pathlib import Path

from edgeproof.backends.registry import backend_of, read_graph
from edgeproof.console import chatter_to, say
from edgeproof.errors import nearest
from edgeproof.graphs import Graph
from flows.models.parts import Part
from flows.toolchains.litert.toolchain import LiteRTToolchain
from flows.toolchains.onnx.toolchain import OnnxToolchain
from flows.toolchains.protocol import Toolchain

TOOLCHAINS: dict[str, Toolchain] = {"onnx": OnnxToolchain(), "litert": LiteRTToolchain()}
NO_INTEGER_ONLY = (
    "an .onnx file has no place for the scale of an integer input or output, so ours stay in "
    "float. For INTEGER_ONLY=1, use RUNTIME=litert or a .tflite."
)


def toolchain_of(graph: Graph | Path) -> Toolchain:
    return TOOLCHAINS[backend_of(graph).name]


def write_graph(part: Part, path: Path, log: Path, **settings: bool) -> list[Path]:
    """Export in the format of the path's suffix. Returns the graph's files."""
    from unittest.mock import patch  # which takes long to import, for a check that exports nothing

    say(f"exporting {path.name}")
    # A model's checks of its own inputs have run on each case, and are no part of a graph.
    with chatter_to(log), patch.dict(os.environ, TRANSFORMERS_DISABLE_TORCH_CHECK="1"):
        toolchain_of(path).export(part, path, **settings)
    return list(read_graph(path).files)


def unknown_recipe(given: Collection[str], variant: str, runtime: str) -> str:
    """A sentence on the first name that is no recipe; or nothing."""
    if not given:
        return ""
    known = TOOLCHAINS[runtime].recipe_names(variant)
    if not (unknown := [name for name in given if name not in known]):
        return ""
    return (
        f"{unknown[0]!r} is no {variant} recipe for {runtime}.{nearest(unknown[0], known)} "
        f"Choose of {', '.join(known)}."
    )
