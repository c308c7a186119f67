"""The layout of a classifier's folder, which may have been made elsewhere."""

from dataclasses import dataclass
from pathlib import Path

GRAPH_NAMES = {"fp32": "model.onnx", "fp16": "model_fp16.onnx", "int8": "model_int8.onnx"}


@dataclass(frozen=True)
class Folder:
    root: Path

    def graph(self, variant: str) -> Path:
        return self.root / "onnx" / GRAPH_NAMES[variant]

    def report(self, name: str) -> Path:
        return self.root / "validation" / f"{name}.json"

    @property
    def fixtures(self) -> Path:
        return self.root / "validation" / "fixtures.json"

    @property
    def reference(self) -> Path:
        return self.root / "validation" / "reference.npz"

    @property
    def index(self) -> Path:
        """Lists the reference's cases, and holds the hashes of it and of the fixtures."""
        return self.root / "validation" / "reference.json"

    @property
    def search(self) -> Path:
        """Cases for choosing an int8 recipe. None of their texts is in the reference."""
        return self.root / "validation" / "search.npz"
