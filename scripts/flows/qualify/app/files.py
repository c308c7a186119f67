"""Write the tokenizer or processor, the labels, the settings, a sample, and the README's code."""

import shutil
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from edgeproof.errors import StepError
from edgeproof.storage import strict_json
from edgeproof.storage.files import atomic_folder
from flows.bundle.app import CARD
from flows.models import tasks
from flows.models.opening import AnyModel
from flows.models.parts import Part, Wanted
from flows.models.pretrained import Pretrained
from flows.qualify.app import answers, inputs
from flows.toolchains.example_code import joined

_COPIED = ("generation_config.json", "config_sentence_transformers.json")


def write_app(
    folder: Path,
    model: AnyModel,
    parts: Sequence[Part],
    wanted: Wanted,
    rules: Mapping[str, Any],
    suffix: str,
) -> list[Path]:
    """`rules` are those of greedy generation, and `suffix` is that of the graphs' files."""
    with atomic_folder(folder) as app:
        card: dict[str, Any] = {"task": model.task.name}
        if isinstance(model, Pretrained):
            _save_settings(app, model, rules)
            card |= _use(app, model, parts, wanted, suffix)
        strict_json.write(app / CARD, card)
    return sorted(path for path in folder.iterdir() if path.is_file())


def _save_settings(app: Path, model: Pretrained, rules: Mapping[str, Any]) -> None:
    if model.medium:
        model.processor.save_pretrained(app)
    if model.takes_text or model.task.labels == "transcript":
        with suppress(StepError):  # CTC runs without one
            model.tokenizer.save_pretrained(app)
    for name in _COPIED:
        if (path := model.source.folder / name).is_file():
            shutil.copyfile(path, app / name)
    if model.label_names:
        strict_json.write(app / "labels.json", model.label_names)
    if rules:
        strict_json.write(app / "generation.json", rules)


def _use(
    app: Path, model: Pretrained, parts: Sequence[Part], wanted: Wanted, suffix: str
) -> dict[str, Any]:
    """A model that takes a picture and a text at once is shown on its made-up example."""
    if model.medium and model.takes_text and model.task is not tasks.TWO_TOWERS:
        return {}
    prepared = [inputs.for_media(app, model, wanted)] if model.medium else []
    if model.takes_text:
        reader = next(part for part in parts if "input_ids" in part.feeds.example)
        prepared.append(inputs.for_texts(app, model, reader, wanted))
    code = [part for one in prepared for part in one.code] + answers.code(model, parts, app, suffix)
    longest = ", ".join(filter(None, (one.longest for one in prepared)))
    return {"code": joined(code), "longest_input": longest}
