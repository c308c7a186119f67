"""The table of a model's variants: for the terminal, for the page and for a model card."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from edgeproof.compare import budget
from edgeproof.steps.report import number

Entry = Mapping[str, Any]
HEADINGS = ("Variant", "Verdict", "Size", "Peak memory", "Latency", "Speed", "SNR", "Task")
# The first whose figures a variant has is the measure of its task.
_TASK_WORDS = (
    "{lost_detections} of {detections} detections lost",
    "overlap {class_iou:.1%} in the worst class",
    "depth off by {depth_error:.1%} at worst",
    "{same_picks} of {picks} pictures pick the same text, cosine {cosine:.4f} at worst",
    "{same_transcripts} of {transcripts} greedy outputs the same",
    "KL {kl_mean:.2g}, top-1 {top1_agreement:.1%}",
    "{order_changes} changes of order",
    "cosine {cosine:.4f} at worst, {same_nearest_neighbour:.0%} keep their neighbour",
    "cosine {cosine:.4f} at worst",
    "{changed_labels} of {labels} labels changed, probability off by {probability_difference:.2g}",
)


def precision_of(variant: str) -> str:
    """Whose gates it gets: 16-bit activations beside int8 weights are judged as int8."""
    return "int8" if variant == "a16w8" else variant


def what_to_try(max_drop: float | None) -> str:
    """Where no quantized graph held."""
    if max_drop:
        return "Allow a larger drop, give more inputs, or ship a finer precision"
    return "Say what may be lost, with MAX_DROP=<points>, or ship a finer precision"


def scores_of(report: Mapping[str, Any]) -> dict[str, Any]:
    found = report.get("scores") or {}
    return {key: found[key] for key in (*budget.KEYS, "labelled") if key in found}


def measures(report: Mapping[str, Any]) -> dict[str, Any]:
    """Of a check's report, the worst of each measure over its cases and outputs."""
    found = [m for case in report.get("cases", ()) for m in case["outputs"].values()]
    found += report.get("rounding", {}).get("outputs", {}).values()

    def values(*keys: str) -> list[Any]:
        return [
            sum(m[key] for key in keys)
            for m in found
            if all(m.get(key) is not None for key in keys)
        ]

    gathered = {
        "snr_db": (
            min,
            [
                m["snr_db"]
                for m in report.get("rounding", {}).get("outputs", {}).values()
                if m["snr_db"] is not None
            ],
        ),
        "cosine": (min, values("cosine")),
        "detections": (sum, values("detections")),
        "lost_detections": (sum, values("lost_detections")),
        "added_detections": (sum, values("added_detections")),
        "class_iou": (min, values("class_iou")),
        "depth_error": (max, values("depth_error")),
        "same_nearest_neighbour": (min, values("same_nearest_neighbour")),
        "order_changes": (sum, values("order_changes", "ties")),
        "labels": (sum, values("samples")),
        "changed_labels": (sum, values("argmax_disagreements", "ties")),
        "probability_difference": (max, values("probability_difference")),
        "transcripts": (sum, values("transcripts")),
        "same_transcripts": (sum, values("same_transcripts")),
    }
    worst = {name: combine(held) for name, (combine, held) in gathered.items() if held}  # type: ignore[operator]
    return {**worst, **report.get("against_transformers", {}), **scores_of(report)}


def label(entry: Entry) -> str:
    return " ".join(str(entry[key]) for key in ("part", "precision") if entry.get(key))


def speed_up(entry: Entry, entries: Sequence[Entry]) -> float | None:
    first = next(e for e in entries if e.get("part") == entry.get("part"))
    base, own = number(first.get("latency_ms")), number(entry.get("latency_ms"))
    return base / own if base and own else None


def rows(entries: Sequence[Entry]) -> list[list[str]]:
    def figure(value: Any, form: str, unit: float = 1) -> str:
        return "-" if (found := number(value)) is None else form.format(found / unit)

    def task(entry: Entry) -> str:
        with suppress(KeyError, TypeError, ValueError):
            against = " (PyTorch {reference_score:.2f})" if entry["labelled"] else ""
            drop = ", drop {drop:.2f} [{drop_interval[0]:.2f}, {drop_interval[1]:.2f}]"
            return f"{{metric}} {{score:.2f}}{against}{drop}".format(**entry)
        for words in _TASK_WORDS:
            try:
                return words.format(**entry)
            except (KeyError, TypeError, ValueError):
                continue
        return "-"

    def verdict(entry: Entry) -> str:
        failed = entry.get("verdict") == "fail" and entry.get("finding") not in (None, "same")
        return str(entry.get("finding" if failed else "verdict")).replace("_", " ")

    return [
        [
            label(entry) + (f" ({entry['recipe']})" if entry.get("recipe") else ""),
            verdict(entry),
            figure(entry.get("bytes"), "{:.1f} MB", 1e6),
            figure(entry.get("peak_memory_bytes"), "{:.0f} MB", 1e6),
            figure(entry.get("latency_ms"), "{:.4g} ms"),
            figure(speed_up(entry, entries), "{:.2f}x"),
            figure(entry.get("snr_db"), "{:.0f} dB"),
            task(entry),
        ]
        for entry in entries
    ]


def as_text(entries: Sequence[Entry]) -> list[str]:
    table = [list(HEADINGS), *rows(entries)]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in table]


def as_markdown(report: Mapping[str, Any], notes: Sequence[str]) -> str:
    table = [HEADINGS, ["---"] * len(HEADINGS), *rows(report["variants"])]
    lead = f"Checked by edgeproof, on {report['place']}: {report['task']}, {report['runtime']}."
    said = [f"- {note}" for note in notes]
    return "\n".join([lead, "", *(f"| {' | '.join(row)} |" for row in table), "", *said, ""])
