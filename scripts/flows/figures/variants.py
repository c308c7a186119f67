"""A variant is one graph of a model at one precision, with its verdict, cost and figures."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from edgeproof.backends.registry import SUFFIXES
from edgeproof.compare import budget
from edgeproof.compare.kinds.kind import combined
from edgeproof.compare.kinds.registry import KINDS
from flows.figures.cost import BesideFp32, Cost

_OF_A_GRAPH = (*SUFFIXES, ".data")


def precision_of(variant: str) -> str:
    """Whose gates it gets: 16-bit activations beside int8 weights are judged as int8."""
    return "int8" if variant == "a16w8" else variant


def what_to_try(max_drop: float | None) -> str:
    """Where no quantized graph held."""
    if max_drop:
        return "Allow a larger drop, give more inputs, or ship a finer precision"
    return "Say what may be lost, with MAX_DROP=<points>, or ship a finer precision"


@dataclass
class Variant:
    precision: str
    verdict: str
    part: str | None = None  # of a model of several graphs
    finding: str | None = None
    message: str = ""
    graph: str | None = None  # these two paths count from the model's folder
    bundle: str | None = None
    cost: Cost = Cost()
    figures: dict[str, Any] = field(default_factory=dict)  # of agreement, by the keys of reports
    recipe: str | None = None
    tried: int = 0  # the candidates that the held-out inputs have judged

    @classmethod
    def of_report(cls, part: str, precision: str, report: Mapping[str, Any]) -> "Variant":
        """Of its check, or of a search that published nothing."""
        block = report["edgeproof"]
        return cls(
            precision,
            block["verdict"],
            part or None,
            block.get("finding"),
            message=block.get("conclusion") or block["message"],
            cost=Cost.read(report.get("cost", {})),
            figures=worst_figures(report),
        )

    @classmethod
    def of_bundle(
        cls, folder: Path, metadata: Mapping[str, Any], report: Mapping[str, Any]
    ) -> "Variant":
        variant = cls.of_report("", metadata["precision"], report)
        variant.recipe = metadata.get("recipe")
        variant.figures |= metadata.get("whole") or {}
        if beside := BesideFp32.read(metadata.get("beside_fp32")):
            variant.cost = beside.own
        elif not variant.cost.bytes:
            graph_files = (path for path in folder.iterdir() if path.suffix in _OF_A_GRAPH)
            variant.cost = Cost(bytes=sum(path.stat().st_size for path in graph_files))
        return variant

    @classmethod
    def read(cls, entry: Mapping[str, Any]) -> "Variant":
        """From an entry of a stored report, whatever that holds."""
        words = ("part", "finding", "message", "graph", "bundle", "recipe")
        stated: dict[str, Any] = {key: str(entry[key]) for key in words if entry.get(key)}
        precision, verdict = str(entry.get("precision") or ""), str(entry.get("verdict"))
        return cls(precision, verdict, cost=Cost.read(entry), figures=dict(entry), **stated)

    def as_json(self) -> dict[str, Any]:
        own = {key: value for key, value in vars(self).items() if key not in ("cost", "figures")}
        return {**own, **asdict(self.cost), **self.figures}

    @property
    def passed(self) -> bool:
        return self.verdict == "pass"

    @property
    def label(self) -> str:
        return label_of(self.part, self.precision)

    def fail(self, message: str) -> None:
        self.verdict, self.message = "fail", message

    def cost_in_fp32(self, variants: Sequence["Variant"]) -> Cost:
        """Of its own part. It has no figures if that graph is not among the variants."""
        in_fp32 = (v.cost for v in variants if (v.part, v.precision) == (self.part, "fp32"))
        return next(in_fp32, Cost())

    def with_fp32(self, beside: BesideFp32 | None) -> list["Variant"]:
        """For the table of a command that judged only this graph."""
        return [Variant("fp32", "-", cost=beside.fp32), self] if beside else [self]


def recipe_in_words(recipe: str, float_layers: Sequence[str]) -> str:
    return f"{recipe}, {len(float_layers)} in float" if float_layers else recipe


def label_of(part: str | None, precision: str) -> str:
    return f"{part} {precision}" if part else precision


def scores_of(report: Mapping[str, Any]) -> dict[str, Any]:
    scores = report.get("scores") or {}
    return {key: scores[key] for key in (*budget.KEYS, "labelled") if key in scores}


def worst_figures(report: Mapping[str, Any]) -> dict[str, Any]:
    """Of a check's report: the worst of each measure, over its cases and outputs."""
    of_outputs = list(report.get("rounding", {}).get("outputs", {}).values())
    of_cases = [m for case in report.get("cases", ()) for m in case["outputs"].values()]
    figures = combined(of_outputs, snr_db=min)
    for kind in KINDS.values():
        figures |= kind.worst_figures(of_cases + of_outputs)
    return figures | report.get("against_transformers", {}) | scores_of(report)
