"""The gates on a head's rows. They read plain JSON, so that any report can be judged again."""

import math
from collections.abc import Sequence
from typing import Any

from edgeproof.compare.limits import HEAD
from edgeproof.steps.gates import Check

MIN_ROWS = 4
MIN_SNR_DB, NEAR_TIE = HEAD.min_row_snr_db, HEAD.tie_margin
MIN_FLOAT_SNR_DB = 100.0
FLOAT_NODES = "whitening"  # in the name of each MatMul that is not a shard
RECIPES = ("plain", "whitened")  # the plainest first

Row = dict[str, Any]


def lowest_snr_db(rows: Sequence[Row], key: str = "snr_db") -> tuple[float | None, str]:
    """The worst SNR and its row. A row with no number is the worst of all."""
    if not rows:
        return None, "there are no rows"
    values = [-math.inf if row[key] is None else row[key] for row in rows]
    return min(values), f"row {values.index(min(values))}"


def near_ties(rows: Sequence[Row]) -> list[int]:
    """Rows whose top token changed to one that the reference ranks all but equal."""
    gaps = [(place, row.get("top1_gap")) for place, row in enumerate(rows) if not row["top1_match"]]
    return [place for place, gap in gaps if gap is not None and 0 <= gap < NEAR_TIE]


def value_checks(rows: Sequence[Row]) -> list[Check]:
    ties = set(near_ties(rows))
    broken = [place for place, row in enumerate(rows) if not row["finite"]]
    misses = [place for place, row in enumerate(rows) if not (row["top1_match"] or place in ties)]
    lowest, where = lowest_snr_db(rows)
    excused = f"{len(ties)} near-ties, under {NEAR_TIE} in the reference's logits" if ties else ""
    return [
        Check("nonfinite_rows", len(broken), "==", 0, f"row {broken[0]}" if broken else ""),
        Check("worst_row_snr_db", lowest, ">", MIN_SNR_DB, where),
        Check("top1_misses", len(misses), "==", 0, f"row {misses[0]}" if misses else excused),
    ]


def row_checks(rows: Sequence[Row]) -> list[Check]:
    return [*value_checks(rows), Check("rows", len(rows), ">=", MIN_ROWS)]


def summary(rows: Sequence[Row]) -> dict[str, Any]:
    return {
        "worst_snr_db": lowest_snr_db(rows)[0],
        "worst_centered_snr_db": lowest_snr_db(rows, "centered_snr_db")[0],
        "top1_matches": sum(row["top1_match"] for row in rows),
        "near_ties": len(near_ties(rows)),
    }


def shards_check(heavy_nodes_on_cpu: Sequence[str]) -> Check:
    """Even one small shard on the CPU means that the head is not placed."""
    shards = [node for node in heavy_nodes_on_cpu if FLOAT_NODES not in node]
    return Check("shard_matmuls_on_cpu", len(shards), "==", 0, ", ".join(shards[:8]))
