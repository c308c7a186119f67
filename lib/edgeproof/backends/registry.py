"""The backends, and the one place that tells which of them a file belongs to."""

from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from edgeproof.backends.litert.backend import LiteRT
from edgeproof.backends.onnx.backend import Onnx
from edgeproof.backends.protocol import Backend
from edgeproof.errors import StepError
from edgeproof.graphs import Graph
from edgeproof.graphs.kv_cache import INTEGER_TYPES, Decoder
from edgeproof.storage.files import existing_file

BACKENDS: dict[str, Backend] = {backend.name: backend for backend in (Onnx(), LiteRT())}
SUFFIXES = tuple(suffix for backend in BACKENDS.values() for suffix in backend.suffixes)


def backend_of(graph: Graph | Path) -> Backend:
    path = graph.path if isinstance(graph, Graph) else graph
    for backend in BACKENDS.values():
        if backend.owns(path):
            return backend
    choices = f"{', '.join(SUFFIXES[:-1])} or {SUFFIXES[-1]}"
    raise StepError(f"{path} is not named as a graph. Give an {choices} file.")


def is_graph(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES


def read_graph(path: Path, signature: str | None = None) -> Graph:
    if not existing_file(path).stat().st_size:
        raise StepError(f"{path} is empty. Export or copy it again.")
    return backend_of(path).read(path, signature)


def read_decoder(path: Path, given: Collection[str] = ()) -> Decoder:
    """`path` is a language model's graph, or the folder of its package."""
    if not path.is_dir():
        existing_file(path)
    decoder = backend_of(path).read_decoder(path, given)
    if set(decoder.cache_types).isdisjoint(INTEGER_TYPES):
        return decoder
    rounds_to = decoder.graph.rounds_to | {"int8"}
    graph = replace(decoder.graph, rounds_to=rounds_to, quantizes_activations=True)
    return replace(decoder, graph=graph)
