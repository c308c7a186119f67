"""Fetch a model from the hub, or complete its cached copy. A whole copy needs no network."""

import glob
import re
import sys
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from edgeproof.errors import StepError, first_line, require

TOKENIZER_FILES = ("*.json", "*.txt", "*.model", "*.jinja", "*.spm", "*.codes")
MODEL_FILES = (*TOKENIZER_FILES, "*.safetensors")
# Those of sentence-transformers' modules, and further chat templates.
SUBFOLDERS = ("[0-9]*_*", "*_[0-9]_*", "additional_chat_templates")
HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?(@[\w./-]+)?")
LICENCE = re.compile(r"(licen[cs]e|notice|copying|use_policy)([._-][\w.-]*)?", re.IGNORECASE)
# Every model has one of these.
_ANCHORS = ("config.json", "adapter_config.json", "modules.json", "tokenizer_config.json")
# With any of these, a model computes something else than without it.
_DECISIVE = ("modules.json", "adapter_config.json", "generation_config.json", "chat_template.jinja")


def snapshot(model: str, weights: bool) -> tuple[Path, list[str]]:
    """The model's folder; and, with no network, the files of which it is unknown if they exist."""
    hub = require("huggingface_hub", "litert")
    require("huggingface_hub.errors", "litert")
    if not sys.stderr.isatty():  # a log gets plain lines
        require("huggingface_hub.utils", "litert").disable_progress_bars()
    name, _, revision = model.partition("@")
    folder = None
    try:
        folder = _anchored(hub, name, revision or None)
        listed = _listing(hub, name, folder.name)
    except Exception as error:  # the hub's and the HTTP client's errors share no base class
        if folder is None:
            raise _refusal(hub, model, error) from error
        return folder, _unknown(hub, name, folder)
    wanted = [path for path in listed if _is_wanted(path, weights)]
    if missing := [path for path in wanted if not (folder / path).exists()]:
        try:
            patterns = list(map(glob.escape, missing))
            hub.snapshot_download(name, revision=folder.name, allow_patterns=patterns)
        except Exception as error:
            raise _refusal(hub, f"{missing[0]} of {model}", error) from error
    return folder, []


def fetch_licence(name: str, commit: str) -> None:
    """Into its snapshot, with the model card that names it. With no network, nothing is."""
    hub = require("huggingface_hub", "litert")
    with suppress(Exception):  # the hub's and the HTTP client's errors share no base class
        for path in _listing(hub, name, commit):
            if LICENCE.fullmatch(path) or path == "README.md":
                hub.hf_hub_download(name, path, revision=commit)


def _anchored(hub: Any, name: str, revision: str | None) -> Path:
    """The snapshot in which transformers would find the model's config. A mirror's listing may
    name a commit that it does not hold."""
    for anchor in _ANCHORS:
        if isinstance(cached := hub.try_to_load_from_cache(name, anchor, revision=revision), str):
            return Path(cached).parent
    for anchor in _ANCHORS:
        with suppress(hub.errors.RemoteEntryNotFoundError):
            return Path(hub.hf_hub_download(name, anchor, revision=revision)).parent
    return Path(hub.hf_hub_download(name, "tokenizer.json", revision=revision)).parent


def _listing(hub: Any, name: str, commit: str) -> list[str]:
    """What the model has on the hub: a file that is not cached may still exist."""
    with suppress(hub.errors.CachedRepoTreeNotFoundError):
        return [file.path for file in hub.get_cached_repo_tree(name, revision=commit)]
    hub.snapshot_download(name, revision=commit, allow_patterns=list(_ANCHORS))  # which caches it
    return [file.path for file in hub.get_cached_repo_tree(name, revision=commit)]


def _is_wanted(path: str, weights: bool) -> bool:
    *folders, file = path.split("/")
    if folders and not any(fnmatchcase(folders[0], pattern) for pattern in SUBFOLDERS):
        return False
    return any(fnmatchcase(file, kind) for kind in (MODEL_FILES if weights else TOKENIZER_FILES))


def _unknown(hub: Any, name: str, folder: Path) -> list[str]:
    asked = {f: hub.try_to_load_from_cache(name, f, revision=folder.name) for f in _DECISIVE}
    return [file for file, answer in asked.items() if answer is None]


def _refusal(hub: Any, wanted: str, error: BaseException) -> StepError:
    if any(isinstance(e, hub.errors.GatedRepoError) for e in (error, error.__cause__)):
        return StepError(
            f"{wanted} is gated. Accept its licence on its page at the hub, then log in with "
            "`hf auth login`, or set HF_TOKEN."
        )
    return StepError(
        f"{wanted} is not a folder, and the hub did not give it ({first_line(error)}). "
        "Check the name and the network, log in if it is private, or give a folder."
    )
