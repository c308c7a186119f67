"""What a manifest claims: fields taken from the evidence, and prose made of those fields alone.

Nothing here needs NumPy.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, fields, replace
from typing import Any

from edgeproof.backends.processors import CPU, NPU
from edgeproof.compare.limits import CLASSIFIER, FLAGS, Limits
from edgeproof.graphs.precision import PRECISIONS
from edgeproof.steps import unreal
from edgeproof.storage import strict_json
from flows.bundle.evidence import Evidence
from flows.bundle.folder import REPORT
from flows.head import gates

UNKNOWN = "not recorded"
_NAMED_CLASSES = 10
_OPTIONS = ("provider_options", "session_options")


@dataclass(frozen=True)
class ScoreClaims:
    max_drop: float | None
    metric: str
    score: float
    reference_score: float
    drop: float
    drop_interval: list[float]
    samples: int
    labelled: bool
    # Format 1 had none of these three, and called all samples held out.
    samples_held_out: bool | None = None
    output: str | None = None
    lost_classes: Sequence[dict[str, Any]] = ()

    @classmethod
    def of(cls, report: Mapping[str, Any]) -> "ScoreClaims | None":
        scores, limits = report.get("scores"), report.get("gates")
        if not (isinstance(scores, dict) and isinstance(limits, dict)):
            return None
        more = {"max_drop": limits.get("max_drop"), "samples_held_out": scores.get("held_out")}
        return cls.read({**scores, **more})

    @classmethod
    def read(cls, stated: Mapping[str, Any]) -> "ScoreClaims":
        values: dict[str, Any] = {key.name: stated.get(key.name) for key in fields(cls)}
        values["lost_classes"] = values["lost_classes"] or []
        return cls(**values)

    def as_json(self) -> dict[str, Any]:
        stated = asdict(self)
        if self.samples_held_out is None:
            del stated["samples_held_out"], stated["output"], stated["lost_classes"]
        return stated

    def in_words(self) -> Iterator[str]:
        """Nothing, if a figure is missing."""
        with suppress(KeyError, TypeError, ValueError):
            yield self._sentence()

    def _sentence(self) -> str:
        low, high = self.drop_interval
        words = f"{self.metric} {self.score:.2f}"
        if self.output:
            words += f" in {self.output}"
        if self.labelled:
            words += f" against PyTorch's {self.reference_score:.2f}"
        words += f", a drop of {self.drop:.2f} points (95% interval {low:.2f} to {high:.2f})"
        if self.max_drop:
            words += f", within a budget of {self.max_drop:g}"
        samples = "samples" if self.samples_held_out is False else "held-out samples"
        words += f", on {self.samples} {samples}"
        if lost := [entry["class"] for entry in self.lost_classes]:
            words += f", but it loses most answers of class {', '.join(lost[:_NAMED_CLASSES])}"
        return words


@dataclass(frozen=True)
class GateClaims:
    """Flags can loosen the gates, and a reader of the manifest should not have to find that out."""

    gates: str  # the precision whose gates it passed
    changed_limits: dict[str, Any]

    @classmethod
    def of(cls, evidence: Evidence) -> "GateClaims | None":
        limits = evidence.document.get("gates")
        if not isinstance(limits, dict) or str(limits.get("precision")) not in PRECISIONS:
            return None
        precision, given = limits["precision"], limits.get("given")
        if not isinstance(given, list):  # format 1 had fixed limits
            defaults = vars(CLASSIFIER[precision] if precision == "fp32" else Limits.of(precision))
            given = [name for name in FLAGS if limits.get(name) != defaults[name]]
        changed = {name: limits[name] for name in FLAGS if name in given and name in limits}
        if evidence.is_decoder:
            changed |= strict_json.field(evidence.document, "budget_given", dict, REPORT)
        return cls(precision, changed)


@dataclass(frozen=True)
class ProofClaims:
    proven: bool
    open: str
    approximated: list[str]
    explained: list[str]

    @classmethod
    def of(cls, report: Mapping[str, Any]) -> "ProofClaims | None":
        if not isinstance(proof := report.get("proof"), dict):
            return None
        lists = (proof.get(key) for key in ("approximated", "explained"))
        approximated, explained = (list(map(str, x)) if isinstance(x, list) else [] for x in lists)
        return cls(
            proof.get("proven") is True, str(proof.get("open") or ""), approximated, explained
        )

    def in_words(self) -> Iterator[str]:
        if self.approximated:
            yield f"the model, but {len(self.approximated)} operators approximate its GELU"
        else:
            yield "proven to be the model, rounded" if self.proven else f"not proven: {self.open}"
        yield from self.explained


@dataclass(frozen=True)
class DecoderClaims:
    context: int
    engine: dict[str, Any] | None
    not_checked: list[str]

    @classmethod
    def of(cls, report: dict[str, Any]) -> "DecoderClaims":
        context = strict_json.field(report, "context", int, REPORT)
        not_checked = strict_json.field(report, "not_checked", list, REPORT)
        return cls(context, report.get("engine"), not_checked)

    def in_words(self) -> Iterator[str]:
        yield f"KV cache to {self.context} tokens"
        yield from (f"not checked: {part}" for part in self.not_checked)


@dataclass(frozen=True)
class HeadClaims:
    npu_node_events: int
    held_out: bool
    near_ties: int
    lowest_snr_db: float | None

    @classmethod
    def of(cls, evidence: Evidence, rows: list[gates.Row]) -> "HeadClaims":
        return cls(
            npu_node_events=evidence.document["npu_node_events"] if evidence.target == NPU else 0,
            held_out=bool(evidence.block) and evidence.document.get("held_out") is True,
            near_ties=len(gates.near_ties(rows)),
            lowest_snr_db=gates.lowest_snr_db(rows)[0],
        )

    def in_words(self, rows: int) -> Iterator[str]:
        if self.npu_node_events:
            yield f"{self.npu_node_events} NPU node events"
        yield f"{rows} rows, {'held out' if self.held_out else 'not known to be held out'}"
        yield f"{rows - self.near_ties} top-1 matches, {self.near_ties} near-ties"
        yield f"lowest SNR {self.lowest_snr_db:.2f} dB"
        yield "component only"


@dataclass(frozen=True)
class Claims:
    """None stands for what the evidence does not speak of."""

    target: str
    cases: int
    how_it_ran: dict[str, Any]  # its device and its options, where there are any
    unreal: Mapping[str, Any]  # the marks of an emulator or a simulator
    fp16_overflow_checked: bool | None
    score: ScoreClaims | None
    head: HeadClaims | None = None
    precision_source: str | None = None
    gates: GateClaims | None = None
    proof: ProofClaims | None = None
    decoder: DecoderClaims | None = None

    @classmethod
    def of(cls, evidence: Evidence) -> "Claims":
        report, placement = evidence.document, evidence.placement
        fp16 = report.get("fp16")
        claims = cls(
            evidence.target,
            evidence.cases,
            {key: placement[key] for key in ("device", *_OPTIONS) if placement.get(key)},
            evidence.unreal,
            fp16.get("rounded") is True if isinstance(fp16, dict) else None,
            ScoreClaims.of(report),
        )
        if evidence.head_rows is not None:
            head = HeadClaims.of(evidence, evidence.head_rows)
            return replace(claims, head=head, proof=ProofClaims.of(report))
        # The probe may infer a precision, and its reports of format 1 do not say whether it did.
        if_unsaid = UNKNOWN if evidence.block["step"] == "probe_placement" else "claimed"
        return replace(
            claims,
            precision_source=evidence.text("precision_source") or if_unsaid,
            gates=GateClaims.of(evidence),
            proof=ProofClaims.of(report),
            decoder=DecoderClaims.of(report) if evidence.is_decoder else None,
        )

    def as_json(self) -> dict[str, Any]:
        """Flat, with the keys of all its parts."""
        stated = {
            "target": self.target,
            "npu_placement_measured": self.target == NPU,
            "cases": self.cases,
            **self.how_it_ran,
            **self.unreal,
        }
        if self.score:
            stated |= self.score.as_json()
        if self.fp16_overflow_checked is not None:
            stated["fp16_overflow_checked"] = self.fp16_overflow_checked
        if self.precision_source:
            stated["precision_source"] = self.precision_source
        for part in (self.head, self.gates, self.proof, self.decoder):
            if part:
                stated |= asdict(part)
        return stated

    def in_words(self) -> str:
        return "; ".join([REPORT, *self._where_it_ran(), *self._what_it_passed()])

    def _where_it_ran(self) -> Iterator[str]:
        yield f"qualified for {qualified_for(self.target, self.unreal)}"
        if self.target != CPU and "device" in self.how_it_ran:
            yield f"device {self.how_it_ran['device']}"
        yield from (f"with its {key}" for key in _OPTIONS if key in self.how_it_ran)
        if self.fp16_overflow_checked is False:
            yield "not checked: fp16 overflow"

    def _what_it_passed(self) -> Iterator[str]:
        if self.head:
            yield from self.proof.in_words() if self.proof else ()
            yield from self.head.in_words(self.cases)
            return
        yield f"{self.cases} cases against their reference{self._gates_in_words()}"
        for part in (self.proof, self.score, self.decoder):
            if part:
                yield from part.in_words()

    def _gates_in_words(self) -> str:
        words = f"; {self.gates.gates} gates" if self.gates else ""
        if self.precision_source == "inferred":
            words += " (inferred from the graph: nobody claimed that precision)"
        if self.gates and (changed := self.gates.changed_limits):
            words += ", but " + ", ".join(f"{name} {limit}" for name, limit in changed.items())
        return words


def qualified_for(target: str, marks: Mapping[str, Any]) -> str:
    if words := unreal.in_words(marks):
        return f"{words}; no real device has run it, and no time or memory was measured"
    if target == NPU:
        return "the AMD NPU (VitisAI)"
    if target == CPU:
        return "the CPU only; no NPU placement was measured"
    return f"the {target} provider only; no AMD NPU placement was measured"
