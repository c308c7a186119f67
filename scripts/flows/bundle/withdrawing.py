"""Move aside the bundles that a failed check has disproved. None is ever deleted."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from edgeproof.backends.processors import CPU, short_name
from edgeproof.errors import StepError
from edgeproof.steps import unreal
from edgeproof.steps.findings import FAULTS, Finding
from edgeproof.steps.report import Report
from edgeproof.storage import strict_json
from edgeproof.storage.files import exclusive
from flows.bundle.evidence import graph_hashes
from flows.bundle.folder import Manifest
from flows.sources.earlier import bundles_in, marked_folder_of, withdraw

_REPORT_OF_MAKE_BUNDLE = "validation.json"


def withdraw_disproved(root: Path, report: Path | None, asked_for: Path | None = None) -> None:
    """`asked_for` is the place that the step was given for its report, if a host's lies elsewhere.
    Call it once the step has ended."""
    bundles = [bundle for folder in root.glob("results/[!.]*/") for bundle in bundles_in(folder)]
    if not (report and bundles):
        return
    try:
        document = strict_json.read(report)
        failed = Report(document, report)
    except (StepError, OSError):
        return
    if failed.block["verdict"] != "fail":
        return
    asked_for = asked_for or report
    own_folder = marked_folder_of(asked_for)
    for bundle in bundles:
        is_its_own = bool(own_folder) and bundle.absolute().parent == own_folder
        if is_its_own and asked_for.name == _REPORT_OF_MAKE_BUNDLE:
            _withdraw(bundle, "the check for a new bundle has failed")
        elif _is_disproved(bundle, document, failed):
            _withdraw(bundle, "its graph has now failed a check")


def _withdraw(bundle: Path, why: str) -> None:
    with exclusive(bundle.with_name(f"{bundle.name}.bundling.json")):
        if bundle.exists():
            withdraw(bundle, why)


def _is_disproved(bundle: Path, document: Any, failed: Report) -> bool:
    """Whether the failure is about this bundle's graph and model, and contradicts its claims."""
    with suppress(StepError, OSError, LookupError, TypeError):
        manifest = Manifest.read(bundle)
        if not graph_hashes(failed) & set(manifest.files.values()):
            return False
        return _is_of_its_model(manifest, document) and _contradicts(manifest, document, failed)
    return False


def _is_of_its_model(manifest: Manifest, document: dict[str, Any]) -> bool:
    """A graph rightly fails against another model. With only a reference, none is known."""
    sources = manifest.metadata["source"], document["source"]
    names_a_model = all("config_sha256" in source or "answers" in source for source in sources)
    return not names_a_model or sources[0]["model"] == sources[1]["model"]


def _contradicts(manifest: Manifest, document: dict[str, Any], failed: Report) -> bool:
    claims, block, gates = manifest.metadata["claims"], failed.block, document["gates"]
    target = short_name((block.get("placement") or {}).get("target", CPU))
    is_on_its_processor = claims["target"] == (CPU if target == "xnnpack" else target)
    is_on_its_processor &= unreal.marks(claims) == unreal.marks(block["env"])
    if block["finding"] == Finding.OTHER_WEIGHTS:  # which a bundle that is not proven says itself
        return claims.get("proven") is True
    if (document.get("proof") or {}).get("computation") == "differs":  # on any processor
        return True
    if not is_on_its_processor or gates["precision"] != claims["gates"]:
        return False
    if block["finding"] in FAULTS:
        return True
    # A cost disproves it only under the very gates that it claims to meet.
    given = {name: gates[name] for name in gates["given"]}
    return block["finding"] == Finding.TOO_COARSE and given == claims["changed_limits"]
