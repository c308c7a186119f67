"""Find a model's folder from a hub id or a path. Once a model is cached, no network is used."""

import os
import re
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from edgeproof.errors import StepError, first_line, require

TOKENIZER_FILES = ("*.json", "*.txt", "*.model", "*.jinja", "*.spm", "*.codes")
MODEL_FILES = (*TOKENIZER_FILES, "*.safetensors")
WEIGHT_FILES = ("config.json", "*.safetensors", "*.safetensors.index.json")
MODULE_FILES = ("[0-9]_*/*.json", "[0-9]_*/*.safetensors")  # of sentence-transformers
_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?(@[\w./-]+)?")


@dataclass(frozen=True)
class Source:
    name: str  # the hub id, or the folder's own name: never a path of this machine
    folder: Path
    revision: str | None  # the hub's commit; None for a folder

    def files(self, patterns: Sequence[str] = MODEL_FILES) -> list[Path]:
        return sorted({path for pattern in patterns for path in self.folder.glob(pattern)})

    def fetch_unless(
        self, present: Sequence[str], patterns: Sequence[str] = TOKENIZER_FILES
    ) -> None:
        """Another program may have cached only a part of the model, such as its weights."""
        if self.revision and not self.files(present):
            nested = any("/" in pattern for pattern in patterns)
            ignored = [] if nested else ["*/*"]
            _download(
                self.name, self.revision, allow_patterns=list(patterns), ignore_patterns=ignored
            )


def resolve(model: str, weights: bool = True, modules: bool = False) -> Source:
    """`model` is a folder, a hub id, or `id@revision`."""
    folder = Path(model).expanduser()
    if folder.is_dir():
        source = Source(folder.resolve().name, folder, None)
    elif _HUB_ID.fullmatch(model) and not folder.exists():
        source = _from_hub(model, weights)
        if modules and source.files(["modules.json"]):
            source.fetch_unless(MODULE_FILES, MODULE_FILES)
    else:
        raise StepError(f"{model} is neither a folder nor a hub id. Give the model's folder.")
    if weights and not (source.files(["config.json"]) and source.files(["*.safetensors"])):
        raise StepError(
            f"{model} needs a config.json and .safetensors weights (pickled weights are never "
            "loaded). Write them with the model's save_pretrained()."
        )
    return source


def folder_name(model: str) -> str:
    """For a model's folder in results/ and cache/."""
    return Path(os.path.abspath(model)).name


def _from_hub(model: str, weights: bool) -> Source:
    hub = require("huggingface_hub", "litert")
    name, _, revision = model.partition("@")
    cached = hub.try_to_load_from_cache(
        name, "config.json" if weights else "tokenizer_config.json", revision=revision or None
    )
    if isinstance(cached, str) and _is_whole(folder := Path(cached).parent, weights):
        return Source(name, folder, folder.name)
    patterns = list(MODEL_FILES if weights else TOKENIZER_FILES)
    folder = _download(name, revision or None, allow_patterns=patterns, ignore_patterns=["*/*"])
    return Source(name, folder, folder.name)


def _download(name: str, revision: str | None, **patterns: list[str]) -> Path:
    hub = require("huggingface_hub", "litert")
    if not sys.stderr.isatty():  # a log gets plain lines
        hub.utils.disable_progress_bars()
    try:
        return Path(hub.snapshot_download(name, revision=_commit(name, revision), **patterns))
    except Exception as error:  # the hub's and the HTTP client's errors share no base class
        model = f"{name}@{revision}" if revision else name
        if any(isinstance(e, hub.errors.GatedRepoError) for e in (error, error.__cause__)):
            raise StepError(
                f"{model} is gated. Accept its licence on its page at the hub, then log in with "
                "`hf auth login`, or set HF_TOKEN."
            ) from error
        raise StepError(
            f"{model} is not a folder, and the hub did not give it ({first_line(error)}). "
            "Check the name and the network, log in if it is private, or give a folder."
        ) from error


def _commit(name: str, revision: str | None) -> str | None:
    """Of the config as it is served, as transformers finds it: a mirror's listing may name a
    commit that it does not hold."""
    hub = require("huggingface_hub", "litert")
    with suppress(require("huggingface_hub.errors", "litert").RemoteEntryNotFoundError):
        return Path(hub.hf_hub_download(name, "config.json", revision=revision)).parent.name
    return revision  # a tokenizer alone


def _is_whole(folder: Path, weights: bool) -> bool:
    """Whether a cached snapshot can serve: a download may have been cut, or for less."""
    if not weights:
        return any(folder.glob("tokenizer.*")) or any(folder.glob("vocab.*"))
    shards = [path.name for path in folder.glob("*.safetensors")]
    totals = [int(m[1]) for name in shards if (m := re.search(r"-of-(\d+)\.safetensors$", name))]
    return len(shards) >= max(totals, default=1)
