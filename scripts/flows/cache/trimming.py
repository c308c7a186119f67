"""List cache/ by kind, and remove the entries that no current report needs."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from edgeproof.errors import StepError
from edgeproof.steps.gates import Check
from edgeproof.steps.step import Step
from edgeproof.storage import strict_json
from edgeproof.storage.files import exclusive
from edgeproof.storage.keys import code_key
from edgeproof.storage.temporary import remove
from flows.cache import ours


@dataclass
class InUse:
    """What the current reports stand on."""

    files: set[Path] = field(default_factory=set)  # with each folder above them
    keys: set[str] = field(default_factory=set)
    is_recording: bool = False

    def add(self, files: Iterable[Path], keys: Iterable[str]) -> None:
        for file in files:
            place = file.parent.resolve() / file.name
            self.files.update([place, *place.parents, file.resolve(), *file.resolve().parents])
        self.keys.update(key[:20] for key in keys)


def hold_every_lock(step: Step) -> None:
    """What a running step has made is in no report yet."""
    for folder in ("results", "cache"):
        for lock in sorted((step.root / folder).rglob(".*.lock")):
            step.hold(exclusive(lock.with_name(lock.name[1 : -len(".lock")]), wait=False))


def trim(step: Step, in_use: InUse, dry_run: bool) -> None:
    cache = step.root.resolve() / "cache"
    total, kinds = _size(cache), {}
    entries = {
        kind: [e for e in ours.entries(cache, *patterns) if cache / "frontier" not in e.parents]
        for kind, patterns in ours.KINDS.items()
    }
    gone: set[Path] = set()
    for kind, found in entries.items():
        spare = [entry for entry in found if not _is_needed(kind, entry, in_use, gone, step.root)]
        kinds[kind] = {"bytes": sum(map(_size, found)), "unneeded_bytes": sum(map(_size, spare))}
        gone.update(spare)
    kinds["other"] = {"bytes": total - sum(k["bytes"] for k in kinds.values()), "unneeded_bytes": 0}
    for entry in () if dry_run else gone:
        remove(entry)
    for kind, sizes in kinds.items():
        if sizes["bytes"]:
            held, spare_bytes = map(_readable, sizes.values())
            step.told.append(f"{kind:<26}{held:>10}, of which {spare_bytes} not needed")
    freed = sum(sizes["unneeded_bytes"] for sizes in kinds.values())
    step.fields.update(cache=kinds, bytes=total, freed_bytes=0 if dry_run else freed)
    left = sum(entry.exists() for entry in gone)
    step.checks.append(Check("unneeded_entries_left", left, "==", len(gone) if dry_run else 0))
    done = "`make trim` would free" if dry_run else "trimming freed"
    step.message_on_pass = f"of the {_readable(total)} in cache/, {done} {_readable(freed)}"


def clean(step: Step) -> None:
    """All that we wrote into cache/ and logs/, and the folders that this leaves empty."""
    found = ours.everything(step.root)
    freed = sum(map(_size, found))
    for entry in found:
        remove(entry)
        remove(entry.with_name(f".{entry.name}.lock"))
        for parent in entry.relative_to(step.root).parents[:-1]:
            with suppress(OSError):
                (step.root / parent).rmdir()
    step.checks.append(Check("entries_left", sum(entry.exists() for entry in found), "==", 0))
    kept = [f"{name}/" for name in ("cache", "logs") if (step.root / name).exists()]
    step.message_on_pass = f"{_readable(freed)} freed"
    step.notes += [f"What else {' and '.join(kept)} may hold was left as it is."] if kept else []


def _is_needed(kind: str, entry: Path, in_use: InUse, gone: set[Path], root: Path) -> bool:
    if kind == "converted structures":  # the next checkpoint of its architecture needs it
        return entry.name.startswith(code_key()[:8])
    if kind == "recorded records":
        return in_use.is_recording
    if kind == "notes of finished steps":
        with suppress(StepError, LookupError, TypeError):
            files = [root.resolve() / name for name in strict_json.read(entry)["files"]]
            return all(file.exists() and gone.isdisjoint([file, *file.parents]) for file in files)
        return False
    return entry.resolve() in in_use.files or entry.name in in_use.keys


def _size(path: Path) -> int:
    files = path.rglob("*") if path.is_dir() else [path]
    total = 0
    for file in files:
        with suppress(OSError):  # a running step may remove it
            total += 0 if file.is_dir() else file.lstat().st_size
    return total


def _readable(size: int) -> str:
    return f"{size / 2**30:.1f} GiB" if size >= 1 << 30 else f"{size / 2**20:.1f} MiB"
