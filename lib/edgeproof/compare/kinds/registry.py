"""The kinds of output by name, and the reader of a meaning that names one."""

import re
from typing import Any

from edgeproof.compare.kinds.depth import Depth
from edgeproof.compare.kinds.detections import Detections
from edgeproof.compare.kinds.embeddings import Embeddings
from edgeproof.compare.kinds.ids import Ids
from edgeproof.compare.kinds.kind import Intermediate, Kind
from edgeproof.compare.kinds.labels import Labels
from edgeproof.compare.kinds.quantities import Quantities, Ranking
from edgeproof.compare.kinds.segmentation import Segmentation
from edgeproof.errors import StepError

KINDS: dict[str, Kind] = {
    "detections": Detections(),
    "segmentation": Segmentation(),
    "depth": Depth(),
    "scores": Ranking(),
    "embedding": Embeddings(),
    "logits": Labels(),
    "probabilities": Labels(),
    "values": Quantities(),
    "ids": Ids(),
    "intermediate": Intermediate(),
}


def parse_meaning(stated: Any, source: object) -> dict[str, Any]:
    """The fields that `logits,axis=1,valid=attention_mask`, or a dict like it, states."""
    try:
        if isinstance(stated, str):
            pairs = (part.rpartition("=") for part in stated.split(","))
            stated = {key.strip().lower() or "kind": text.strip() for key, _, text in pairs}
        return {key: _parse_field(key, value) for key, value in stated.items()}
    except (ValueError, TypeError, AttributeError):
        raise StepError(
            f"{source}: {stated!r} is no meaning. Give a kind ({', '.join(KINDS)}), and if "
            "need be axis=<number or none>, valid=<input> or id_columns=<numbers>."
        ) from None


def _parse_field(key: str, value: Any) -> Any:
    match key:
        case "kind" if value.lower() in KINDS:
            return value.lower()
        case "axis" | "valid" if str(value).lower() == "none":
            return None
        case "axis" | "blank":
            return int(value)
        case "valid" | "boxes":
            return str(value)
        case "id_columns":
            return tuple(map(int, re.findall(r"-?\d+", str(value))))
    raise ValueError(key)
