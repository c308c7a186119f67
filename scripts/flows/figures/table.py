"""The table of a model's variants: for the terminal, for the page and for a model card."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from edgeproof.compare.kinds.registry import KINDS
from edgeproof.steps.findings import Finding
from edgeproof.steps.report import number
from flows.figures.cost import Cost, in_bytes
from flows.figures.variants import Variant

HEADINGS = ("Variant", "Verdict", "Size", "Peak memory", "Latency", "Speed", "SNR", "Task")
# The first whose figures a variant has is the measure of its task.
_TASK_WORDS = (
    "{same_picks} of {picks} pictures pick the same text, cosine {cosine:.4f} at worst",
    "{same_transcripts} of {transcripts} greedy outputs the same",
    "KL {kl_mean:.2g}, top-1 {top1_agreement:.1%}",
    *(words for kind in KINDS.values() for words in kind.table_words),
)
_DROP = "drop {drop:.2f} [{drop_interval[0]:.2f}, {drop_interval[1]:.2f}]"
_SCORE_ON_LABELS = "{metric} {score:.2f} (PyTorch {reference_score:.2f}), " + _DROP
_SCORE = "{metric} {score:.2f}, " + _DROP


def rows(variants: Sequence[Variant]) -> list[list[str]]:
    return [_row(variant, variant.cost_in_fp32(variants)) for variant in variants]


def _row(variant: Variant, baseline: Cost) -> list[str]:
    cost = variant.cost
    return [
        f"{variant.label} ({variant.recipe})" if variant.recipe else variant.label,
        _verdict(variant),
        in_bytes(cost.bytes),
        in_bytes(cost.peak_memory_bytes),
        _figure(cost.latency_ms, "{:.4g} ms"),
        _figure(cost.speed_up(baseline), "{:.2f}x") + " (slower)" * cost.is_slower_than(baseline),
        _figure(variant.figures.get("snr_db"), "{:.0f} dB"),
        task_in_words(variant.figures),
    ]


def _figure(value: Any, form: str) -> str:
    measured = number(value)
    return "-" if measured is None else form.format(measured)


def _verdict(variant: Variant) -> str:
    if variant.verdict == "fail" and variant.finding and variant.finding != Finding.SAME:
        return variant.finding.replace("_", " ")
    return variant.verdict


def task_in_words(figures: Mapping[str, Any]) -> str:
    score = _SCORE_ON_LABELS if figures.get("labelled") else _SCORE
    for words in (score, *_TASK_WORDS):
        with suppress(LookupError, TypeError, ValueError):
            return words.format_map(figures)
    return "-"


def as_text(variants: Sequence[Variant]) -> list[str]:
    table = [list(HEADINGS), *rows(variants)]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in table]


def as_markdown(variants: Sequence[Variant]) -> list[str]:
    table = [HEADINGS, ["---"] * len(HEADINGS), *rows(variants)]
    return [f"| {' | '.join(row)} |" for row in table]
