"""A folder of files under a manifest of their hashes, as vLLM-Omni's graph stage loads it."""

import os
import re
import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from edgeproof.console import say
from edgeproof.errors import StepError
from edgeproof.steps.gates import Check
from edgeproof.storage import strict_json
from edgeproof.storage.files import HashedFile, atomic_folder, inside, sha256_file, write_bytes
from edgeproof.storage.strict_json import field
from flows.bundle.signatures import signature_of
from flows.sources.earlier import MANIFEST, free_place, is_bundle

INPUTS, REPORT, README = "inputs.npz", "validation_report.json", "README.md"
EXAMPLE = "example"  # the folder of its plain files
SECOND_REPORT, WHOLE_REPORT = "second_validation_report.json", "whole_report.json"
SCHEMA_VERSION = 1
MAX_FILES = 10_000
_KEYS = {"schema_version", "component", "files", "metadata"}
_SHA256 = re.compile("[0-9a-f]{64}")


@dataclass(frozen=True)
class Manifest:
    component: str
    files: dict[str, str]  # name -> SHA-256
    metadata: dict[str, Any]

    @classmethod
    def parse(cls, document: Any, source: Path) -> "Manifest":
        version = field(document, "schema_version", int, source)
        component = field(document, "component", str, source)
        files, metadata = (field(document, key, dict, source) for key in ("files", "metadata"))
        named = [field(metadata, key, str, source) for key in ("graph_file", "example_inputs_file")]
        problems = {
            f"has schema_version {version}, not {SCHEMA_VERSION}": version != SCHEMA_VERSION,
            f"has a key beside {', '.join(sorted(_KEYS))}": set(document) != _KEYS,
            "names no component": not component.strip(),
            f"lists over {MAX_FILES} files": len(files) > MAX_FILES,
            "lists itself": MANIFEST in files,
            f"does not list both {' and '.join(named)}": not set(named) <= set(files),
        }
        for problem in (text for text, found in problems.items() if found):
            raise StepError(f"{source} {problem}. Make the bundle again.")
        for name in files:
            if not _SHA256.fullmatch(field(files, name, str, source)):
                raise StepError(f"{source}: {name!r} has no SHA-256. Make the bundle again.")
            if not name.isprintable() or name.rpartition("/")[2] in ("", "."):
                raise StepError(f"{source}: {name!r} is no file name. Make the bundle again.")
            inside(source.parent, name, source)
        return cls(component, files, metadata)

    @classmethod
    def read(cls, folder: Path) -> "Manifest":
        path = inside(folder, MANIFEST, folder)
        return cls.parse(strict_json.read(path, "Give a folder that `make bundle` wrote."), path)


def unlisted_files(folder: Path, manifest: Manifest) -> list[str]:
    """A link to a folder counts as a file, and is not followed."""
    found = []
    for parent, folders, files in os.walk(folder, onerror=_raise):
        links = [name for name in folders if os.path.islink(os.path.join(parent, name))]
        found += [Path(parent, name).relative_to(folder).as_posix() for name in files + links]
    listed = {os.path.normpath(name) for name in [MANIFEST, *manifest.files]}
    return sorted(name for name in found if os.path.normpath(name) not in listed)


def _raise(error: OSError) -> None:
    raise error


def file_checks(folder: Path, manifest: Manifest, hashes: Mapping[str, str]) -> list[Check]:
    """`hashes` holds those of the listed files that exist."""
    found = {
        "changed_files": [name for name in hashes if hashes[name] != manifest.files[name]],
        "missing_files": [name for name in manifest.files if name not in hashes],
        "extra_files": unlisted_files(folder, manifest),
    }
    return [Check(kind, len(names), "==", 0, ", ".join(names)) for kind, names in found.items()]


def refuse_other_folder(folder: Path) -> None:
    """Only nothing, an empty folder or a bare bundle may be replaced."""
    if not folder.exists() or (folder.is_dir() and not any(folder.iterdir())):
        return
    try:
        extra = unlisted_files(folder, Manifest.read(folder))
        problem = f"holds {extra[0]}, which its manifest does not list" if extra else ""
    except StepError:
        problem = "is not a bundle, or its manifest is damaged"
    if problem:
        raise StepError(
            f"{folder} {problem}, so it is left as it is. Move it away, and run this again."
        )


def write_bundle(
    folder: Path,
    copies: Mapping[str, HashedFile | bytes],
    component: str,
    metadata: dict[str, Any],
    example: Mapping[str, Any],
) -> Manifest:
    """Replace `folder`, whole or not at all. Each copy must hash to what was judged."""
    from edgeproof.storage.arrays import write_arrays  # numpy, which verifying does without

    refuse_other_folder(folder)
    aside = _place_for_older(folder, metadata, copies)
    with atomic_folder(folder, keep_in=aside) as partial:
        write_arrays(partial / INPUTS, example.items())
        files = {INPUTS: sha256_file(partial / INPUTS)}
        for name, original in copies.items():
            if isinstance(original, bytes):
                write_bytes(partial / name, original)
                files[name] = sha256_file(partial / name)
                continue
            copy = inside(partial, name, original.path)
            if copy.exists() or name.lower() == MANIFEST:
                raise StepError(f"a bundle has its own {name}. Rename {original.path}.")
            _copy(original.path, copy)
            files[name] = sha256_file(copy)
            if files[name] != original.sha256:
                raise StepError(f"{original.path} changed while the step ran. Run it again.")
        manifest = Manifest(component, dict(sorted(files.items())), metadata)
        strict_json.write(partial / MANIFEST, {"schema_version": SCHEMA_VERSION, **vars(manifest)})
    if aside:
        if (signature := signature_of(folder)).exists():
            signature.rename(signature_of(aside))
        say(f"the bundle of other weights that was here is now in {aside}")
    return manifest


def _place_for_older(
    folder: Path, metadata: dict[str, Any], copies: Mapping[str, HashedFile | bytes]
) -> Path | None:
    """A bundle of the same model is replaced. One of another is kept."""
    if not is_bundle(folder):
        return None
    old, weights = Manifest.read(folder), metadata["source"]["weights_sha256"]
    if weights and isinstance(source := old.metadata.get("source"), dict):
        same = source.get("weights_sha256") == weights
    else:
        held = {file.sha256 for file in copies.values() if isinstance(file, HashedFile)}
        made_here = INPUTS, REPORT, README, EXAMPLE
        same = all(h in held for n, h in old.files.items() if n.partition("/")[0] not in made_here)
    return None if same else free_place(folder.resolve().parent) / folder.resolve().name


def _copy(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(source, target)
    with target.open("r+b") as written:
        os.fsync(written.fileno())
