"""Put scanned files in --output, and take away those of an earlier run. Others' files stay."""

import shutil
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from edgeproof.errors import StepError
from edgeproof.storage import strict_json
from edgeproof.storage.files import atomic_file
from flows.frontier import ROLES
from flows.frontier.fixture import files_of


def copy(source: Path, target: Path) -> None:
    with source.open("rb") as content, atomic_file(target) as stream:
        shutil.copyfileobj(content, stream)


def publish(staged: Path, output: Path, fixture_ids: Collection[str]) -> None:
    _remove_stale(output, fixture_ids)
    for fixture_id in fixture_ids:
        # The fixture manifest comes first, as it is what marks the folder as ours.
        for name in files_of(fixture_id).values():
            copy(staged / name, output / name)


def _remove_stale(output: Path, current: Collection[str]) -> None:
    """A file is ours if it has our name and names itself inside: a renamed copy is the user's."""
    for role in ROLES:
        for folder in output.glob(f"fixtures/fidelity_p1_*_{role}"):
            names = files_of(folder.name)
            ours = _says(output / names["fixture_manifest"], "fixture_id", folder.name)
            if ours and folder.name not in current and not folder.is_symlink():
                for kind in ("frontier_csv", "sidecar", "fixture_manifest"):
                    (output / names[kind]).unlink(missing_ok=True)
                if not any(folder.iterdir()):
                    folder.rmdir()
        for config in output.glob(f"configs/fidelity_p1_*_{role}.json"):
            if config.stem not in current and _says(config, "fixture_ids", [config.stem]):
                config.unlink()


def _says(path: Path, key: str, value: object) -> bool:
    with suppress(StepError):
        document = strict_json.read(path)
        return isinstance(document, dict) and document.get(key) == value
    return False
