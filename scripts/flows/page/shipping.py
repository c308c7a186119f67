"""What to ship: each model's best bundle, beside fp32 and beside the bundle before it."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from edgeproof.errors import StepError
from edgeproof.steps import unreal
from edgeproof.steps.report import Report, number
from edgeproof.storage import strict_json
from edgeproof.storage.files import inside, relative, sha256_file
from flows.figures import table
from flows.figures.cost import BesideFp32, in_bytes
from flows.figures.variants import Variant
from flows.sources.earlier import MANIFEST, bundles_in

_REPORT = "validation_report.json"


@dataclass(frozen=True)
class Bundle:
    folder: Path
    model: str
    place: str  # its runtime and its processor
    variant: Variant
    beside_fp32: BesideFp32 | None

    @classmethod
    def read(cls, folder: Path) -> "Bundle | None":
        """None unless its files are those of its manifest, and its evidence passes."""
        with suppress(StepError, OSError, LookupError, TypeError, AttributeError):
            manifest = strict_json.read(folder / MANIFEST)
            files = {inside(folder, name, folder): h for name, h in manifest["files"].items()}
            is_whole = all(sha256_file(path) == stated for path, stated in files.items())
            report, metadata = strict_json.read(folder / _REPORT), manifest["metadata"]
            if is_whole and Report(report, folder).judged_again()[0] == "pass":
                return cls(
                    folder,
                    str(metadata["source"]["model"]),
                    _place(metadata, report["edgeproof"]["env"]),
                    Variant.of_bundle(folder, metadata, report),
                    BesideFp32.read(metadata.get("beside_fp32")),
                )
        return None

    @property
    def rank(self) -> tuple[bool, float]:
        """The best is the first. It is fp32 only if nothing else passed."""
        goal = self.beside_fp32.goal if self.beside_fp32 else "size"
        cost = self.variant.cost
        return self.variant.precision == "fp32", cost.figure(goal) or cost.bytes or 0


@dataclass(frozen=True)
class Shipment:
    best: Bundle
    path: str  # below results/
    before: Bundle | None

    @property
    def facts(self) -> Iterator[tuple[str, str]]:
        variant, beside = self.best.variant, self.best.beside_fp32
        yield "Score", table.task_in_words(variant.figures)
        yield "Size", beside.size_in_words() if beside else in_bytes(variant.cost.bytes)
        yield "Speed", (beside and beside.speed_in_words()) or "not measured beside fp32"
        if self.before:
            yield "Against the bundle before", _changes(self.before.variant, variant)


def shipments(results: Path) -> list[Shipment]:
    """One for each model, runtime and processor."""
    candidates = defaultdict(list)
    for folder in sorted(path for path in results.glob("[!.]*") if path.name != "earlier"):
        for bundle in filter(None, map(Bundle.read, bundles_in(folder))):
            candidates[bundle.model, bundle.place].append((bundle, folder))
    chosen = (min(own, key=lambda pair: pair[0].rank) for _, own in sorted(candidates.items()))
    return [
        Shipment(best, relative(best.folder, results), _before(best, folder))
        for best, folder in chosen
    ]


def _before(bundle: Bundle, source: Path) -> Bundle | None:
    """The last one that stood in its place."""
    manifests = source.glob(f"**/earlier/*/**/{bundle.folder.name}/{MANIFEST}")
    newest_first = sorted(manifests, key=lambda path: -path.stat().st_mtime_ns)
    earlier = filter(None, (Bundle.read(path.parent) for path in newest_first))
    return next((other for other in earlier if other.place == bundle.place), None)


def _place(metadata: dict, env: dict) -> str:
    runtime = "LiteRT" if metadata["graph_file"].endswith(("tflite", "lm")) else "ONNX Runtime"
    return f"{runtime} on {unreal.in_words(env) or metadata['target']}"


def _changes(before: Variant, now: Variant) -> str:
    changes = []
    old, new = (number(variant.figures.get("score")) for variant in (before, now))
    if old is not None and new is not None and before.figures["metric"] == now.figures["metric"]:
        changes.append(f"{now.figures['metric']} from {old:.2f} to {new:.2f}")
    changes.append(f"size from {in_bytes(before.cost.bytes)} to {in_bytes(now.cost.bytes)}")
    if before.cost.latency_ms and now.cost.latency_ms:
        changes.append(f"latency from {before.cost.latency_ms:.3g} to {now.cost.latency_ms:.3g} ms")
    return "; ".join(changes)
