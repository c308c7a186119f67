"""What the exporter writes into a head's metadata, so that the facts travel with its hash."""

from dataclasses import asdict, dataclass
from typing import Any, get_origin, get_type_hints

from edgeproof.storage import strict_json


@dataclass(frozen=True)
class Note:
    model: str
    checkpoint_revision: str
    recipe: str
    quantization: str
    onnx_version: str
    shard_columns: int
    calibration_rows: list[Any]  # the digests of the rows that set the ranges
    held_out_sha256: str
    source_cpu_reference: list[Any]  # the float head's measures on that file
    source: dict[str, Any]  # empty in a head of format 1

    def encode(self) -> str:
        return strict_json.encode(asdict(self), indent=None).decode()

    @classmethod
    def decode(cls, text: str, source: object) -> "Note":
        if isinstance(document := strict_json.parse(text, source), dict):
            document.setdefault("source", {})
        kinds = {name: get_origin(kind) or kind for name, kind in get_type_hints(cls).items()}
        return cls(*(strict_json.field(document, *entry, source) for entry in kinds.items()))
