"""What a graph file says of itself, read without a runtime session."""

from pathlib import Path

from edgeproof.errors import StepError
from edgeproof.graphs.graph import Graph, Tensor
from edgeproof.storage.files import existing_file

__all__ = ["LITERT_SUFFIXES", "SUFFIXES", "Graph", "Tensor", "read_graph"]
LITERT_SUFFIXES = (".tflite", ".litertlm")
SUFFIXES = (".onnx", *LITERT_SUFFIXES)


def read_graph(path: Path, signature: str | None = None) -> Graph:
    if not existing_file(path).stat().st_size:
        raise StepError(f"{path} is empty. Export or copy it again.")
    if path.suffix.lower() in LITERT_SUFFIXES:
        from edgeproof.backends.litert.reading import read_tflite

        return read_tflite(path, signature)
    if path.suffix.lower() == ".onnx":
        from edgeproof.backends.onnx.reading import read_onnx

        return read_onnx(path)
    raise StepError(f"{path} is not named as a graph. Give an .onnx, .tflite or .litertlm file.")
