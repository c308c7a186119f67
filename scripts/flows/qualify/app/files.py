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

_COPIED = ("generation_config.json", "config_sentence_transformers.json")


def write_app(
    folder: Path,
    model: AnyModel,
    parts: Sequence[Part],
    wanted: Wanted,
    rules: Mapping[str, Any],
) -> list[Path]:
    """`rules` are those of greedy generation."""
    with atomic_folder(folder) as app:
        card: dict[str, Any] = {"task": model.task.name}
        if isinstance(model, Pretrained):
            _save_settings(app, model, rules)
            card |= _use(app, model, parts, wanted)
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


def _use(app: Path, model: Pretrained, parts: Sequence[Part], wanted: Wanted) -> dict[str, Any]:
    """A model that takes a picture and a text at once is shown on its made-up example."""
    if model.medium and model.takes_text and model.task is not tasks.TWO_TOWERS:
        return {}
    prepared = [inputs.for_media(app, model, wanted)] if model.medium else []
    if model.takes_text:
        reader = next(part for part in parts if "input_ids" in part.feeds.example)
        prepared.append(inputs.for_texts(app, model, reader, wanted))
    code = [*(one.code for one in prepared), answers.code(model, parts, app)]
    longest = ", ".join(filter(None, (one.longest for one in prepared)))
    return {"code": _with_imports_first("\n\n".join(code)), "longest_input": longest}


def _with_imports_first(code: str) -> str:
    lines = code.splitlines()
    imports = [line for line in lines if line.startswith(("import ", "from "))]
    rest = "\n".join(line for line in lines if line not in imports).strip()
    while "\n\n\n\n" in rest:
        rest = rest.replace("\n\n\n\n", "\n\n\n")
    return "\n".join([*sorted({*imports}, reverse=True), "", rest, ""]).lstrip()
