"""A model's source: where it came from, what its config says, and which weights it has."""

import re
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from edgeproof import machine
from edgeproof.console import chatter_to, say
from edgeproof.errors import StepError, require
from edgeproof.steps.step import Step
from edgeproof.storage import strict_json
from edgeproof.storage.folders import Origin
from edgeproof.storage.keys import content_key, digest_of, named
from edgeproof.storage.sealed import kept_folder
from flows.sources import adapters, hub
from flows.sources.earlier import put_older_aside
from flows.sources.families import Config
from flows.sources.weights import shards

_DEFINING = ("config.json", "modules.json", "[0-9]*_*/config.json")
_PROCESSING = (
    "*processor_config.json", "tokenizer_config.json", "generation_config.json",
    "sentence_bert_config.json", "config_sentence_transformers.json",
)  # fmt: skip


@dataclass(frozen=True)
class Source:
    given: str  # as the user typed it
    name: str  # the hub id, or the folder's own name: never a path of this machine
    folder: Path  # a plain checkpoint; of an adapter, merged with its base
    revision: str | None  # the hub's commit; None for a folder
    unknown: Sequence[str] = ()  # files that it may have on the hub, which could not be asked

    @cached_property
    def config(self) -> Config:
        return Config.read(self.folder)

    def files(self, kinds: Sequence[str] = hub.MODEL_FILES) -> list[Path]:
        patterns = [*kinds, *(f"{folder}/**/{kind}" for folder in hub.SUBFOLDERS for kind in kinds)]
        return sorted({path for pattern in patterns for path in self.folder.glob(pattern)})

    @property
    def weight_files(self) -> list[Path]:
        """Those that are loaded: the model's own, then those of its further modules."""
        further = [path for path in self.files(["*.safetensors"]) if path.parent != self.folder]
        return [*shards(self.folder), *further]

    def hashes(self, step: Step, files: Sequence[Path] | None = None) -> dict[str, str]:
        """For a key. The names count, as a file that is renamed may no longer be the one loaded."""
        return named(map(step.input, self.files() if files is None else files), self.folder)

    def identity(self, step: Step) -> dict[str, Any]:
        """The `source` of a bundle."""
        return {
            "model": self.name if self.revision else Origin.of_model(self.given, step.root).shown,
            "revision": self.revision,
            "weights_sha256": digest_of(self.hashes(step, self.weight_files)),
            "config_sha256": self._config_key,
            "processors_sha256": self._settings_key(_PROCESSING),
        }

    @cached_property
    def _defining_files(self) -> list[Path]:
        return sorted(path for pattern in _DEFINING for path in self.folder.glob(pattern))

    @cached_property
    def _config_key(self) -> str:
        return self._settings_key(_DEFINING)

    def _settings_key(self, patterns: Sequence[str]) -> str:
        """The same for a checkpoint that was only saved again."""
        paths = sorted(path for pattern in patterns for path in self.folder.glob(pattern))
        settings = [strict_json.parse(path.read_bytes(), path, allow_nan=True) for path in paths]
        for config in (config for config in settings if isinstance(config, dict)):
            for key in ("transformers_version", "_name_or_path", "__version__", "is_local"):
                config.pop(key, None)
        return content_key(settings=settings)

    def differs_from(self, step: Step, source: Mapping[str, Any]) -> str:
        """What tells it from the model of that identity; or nothing."""
        now = self.identity(step)
        if source.get("weights_sha256") != now["weights_sha256"]:
            return "other weights"
        if source.get("config_sha256", self._config_key) != self._config_key:
            return "the same weights, but another config"
        if source.get("processors_sha256", now["processors_sha256"]) != now["processors_sha256"]:
            return "the same weights, but other settings for its tokenizer, processor or generation"
        return ""

    def subject(self, step: Step, **more: Any) -> dict[str, Any]:
        return {"model": self.name, "source": Origin.of_model(self.given, step.root).id, **more}

    def take_folder(self, step: Step) -> None:
        """Put aside what other weights of this source left in the folder of the step's report."""
        hashes = self.hashes(step, [*self.weight_files, *self._defining_files])
        put_older_aside(step, self.given, set(hashes.values()))

    def licence(self) -> tuple[str | None, list[Path]]:
        """Its name, as the model card gives it, and its files."""
        if self.revision:
            hub.fetch_licence(self.name, self.revision)
        folder = find(self.given).folder  # of an adapter, not the merged copy
        files = [
            p for p in sorted(folder.iterdir()) if hub.LICENCE.fullmatch(p.name) and p.is_file()
        ]
        return _licence_in(folder / "README.md"), files

    def refuse_own_code(self, file: str = "config.json") -> None:
        """transformers would run a class of its own in that code's place, and say nothing."""
        settings = strict_json.read(path) if (path := self.folder / file).is_file() else {}
        if own := settings.get("auto_map") if isinstance(settings, dict) else None:
            code = ", ".join(map(str, own.values() if isinstance(own, dict) else own))
            raise StepError(
                f"{self.name} has code of its own ({code}, under auto_map in {file}), which is "
                "never run. Load it in a function of yours, and give MODEL=<file>.py:<function>; "
                "or, if transformers' own class is what you run, remove auto_map."
            )


def _licence_in(card: Path) -> str | None:
    read_header = require("huggingface_hub.repocard", "torch").metadata_load
    try:
        header = read_header(card) or {}
    except Exception:  # it has no card, or no header that YAML reads; the hub shows none either
        return None
    named = header.get("license_name") or header.get("license") or header.get("licence")
    return ", ".join(map(str, named)) if isinstance(named, list) else named and str(named)


def find(model: str, weights: bool = True) -> Source:
    """`model` is a folder, a hub id, or `id@revision`. An adapter stays as it is."""
    folder = Path(model).expanduser()
    if folder.is_dir():
        return Source(model, folder.resolve().name, folder, None)
    if re.search(r"\.py(:\w*)?$", model):
        raise StepError(
            f"{model} is no transformers model. qualify, check, bundle and locate take a function "
            "of yours, as MODEL=<file>.py:<function>."
        )
    if not hub.HUB_ID.fullmatch(model) or folder.exists():
        raise StepError(f"{model} is neither a folder nor a hub id. Give the model's folder.")
    folder, unknown = hub.snapshot(model, weights)
    if unknown and weights:
        say(
            f"note: {model} is cached in part, and the hub cannot be reached, so it is unknown "
            f"whether it has {', '.join(unknown)}. It is taken to have none."
        )
    return Source(model, model.partition("@")[0], folder, folder.name, unknown)


def resolve(model: str, root: Path = Path(), weights: bool = True) -> Source:
    source = find(model, weights)
    if (source.folder / adapters.CONFIG).is_file():
        source = _merged(find(model), root)
    if weights and not ((source.folder / "config.json").is_file() and shards(source.folder)):
        raise StepError(
            f"{model} needs a config.json and .safetensors weights (pickled weights are never "
            "loaded). Write them with the model's save_pretrained()."
        )
    return source


def _merged(adapter: Source, root: Path) -> Source:
    """As a plain checkpoint in cache/, which every exporter can read."""
    base = adapter
    if not ((adapter.folder / "config.json").is_file() and shards(adapter.folder)):
        base = find(adapters.base_of(adapter.folder))
    base.refuse_own_code()
    parts = [{p.relative_to(s.folder).as_posix(): p for p in s.files()} for s in (base, adapter)]
    versions = [machine.package_version(name) for name in ("peft", "transformers")]
    folder = root / "cache" / "merged" / content_key(files=parts, by=versions)[:20]

    def merge_into(empty: Path) -> None:
        say(f"merging the adapter {adapter.name} into its base")
        for name, path in (parts[0] | parts[1]).items():
            if "/" in name or not re.search(r"\.safetensors|^adapter_config", name):
                (empty / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(path, empty / name)
        with chatter_to(root / "logs" / "merge_adapter.log"):
            adapters.merge(base.folder, adapter.folder, empty)

    return replace(adapter, folder=kept_folder(folder, merge_into))
