"""The layout of results/<model name>/, as far as `make qualify` writes it."""

from dataclasses import dataclass
from pathlib import Path

SUFFIXES = {"onnx": ".onnx", "litert": ".tflite"}


@dataclass(frozen=True)
class Folder:
    """A part is empty, but for a model of several graphs."""

    model: Path
    runtime: str

    @property
    def own(self) -> Path:
        return self.model / f"qualify_{self.runtime}"

    def _named(self, *words: str) -> str:
        return "_".join(filter(None, words))

    def graph(self, part: str, precision: str) -> Path:
        return self.own / (self._named(self.model.name, part, precision) + SUFFIXES[self.runtime])

    def search(self, part: str) -> Path:
        return self.own / f"{self._named(part, 'search')}.npz"

    def reference(self, part: str) -> Path:
        return self.own / f"{self._named(part, 'reference')}.npz"

    def report(self, *words: str) -> Path:
        return self.own / f"{self._named(*words)}.json"

    def bundle(self, part: str, precision: str) -> Path:
        return self.own / self._named("bundle", part, precision)

    @property
    def transcripts(self) -> Path:
        return self.own / "transcripts.json"
