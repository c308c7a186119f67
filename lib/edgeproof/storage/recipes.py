"""How we quantized a graph. It is kept under the graph's hash, so that it finds any copy again.

It is no part of the graph, as the keys of the user's samples must not ship with a bundle.
"""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from edgeproof.errors import StepError
from edgeproof.storage import strict_json
from edgeproof.storage.keys import content_key


@dataclass(frozen=True)
class RecipeRecord:
    recipe: str
    float_layers: list[str] | None  # None leaves them to be read from the graph
    searched: list[str] | None = None  # the keys of the samples that chose and tuned it
    beside_fp32: dict[str, Any] | None = None  # its cost and the float graph's, for a bundle

    @staticmethod
    def path(root: Path, graph_hashes: Sequence[str]) -> Path:
        return root / "results" / ".recipes" / f"{content_key(graph=graph_hashes)[:32]}.json"

    def write(self, root: Path, graph_hashes: Sequence[str]) -> None:
        strict_json.write_cached(self.path(root, graph_hashes), asdict(self))

    @classmethod
    def read(cls, root: Path, graph_hashes: Sequence[str]) -> "RecipeRecord | None":
        if not (path := cls.path(root, graph_hashes)).exists():
            return None
        try:
            return cls(**strict_json.read_cached(path))
        except (StepError, TypeError):
            raise StepError(
                f"{path} says which samples chose this graph's recipe, and is damaged. Quantize "
                "the graph again, or delete that file."
            ) from None
