"""Run a transformers model on texts, and keep its hidden states before the final norm."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from edgeproof import machine
from edgeproof.console import chatter_to, progress, say
from edgeproof.errors import StepError
from edgeproof.steps.gates import Check
from edgeproof.steps.report import CaseCount
from edgeproof.steps.step import Step
from edgeproof.storage.keys import content_key
from flows.head.activations import Activations
from flows.head.gates import MIN_ROWS
from flows.inputs.texts import read_texts
from flows.models.language import LanguageModel
from flows.sources import checkpoints
from flows.sources.loading import load_tokenizer

DEFAULT_TEXTS = Path(__file__).resolve().parents[2] / "samples" / "head_texts.jsonl"
MAX_TEXTS = 128
MAX_TOKENS = 128
_OPENING = "Twelve lanterns"

Picks = list[tuple[list[int], list[int]]]  # a text's tokens, and the positions to keep


def capture(
    step: Step, model: str, texts_path: Path, folder: Path, rows: int, column: str | None = None
) -> None:
    step.input(texts_path)
    given = read_texts(texts_path, column=column)
    texts = _spread(list(dict.fromkeys(text.text for text in given)), MAX_TEXTS)
    if len(texts) < 2:
        raise StepError(f"{texts_path} has one distinct text, so none can be held out. Add more.")
    sets = [texts[0::2], texts[1::2]]
    if texts_path != DEFAULT_TEXTS:  # the first held-out row ships, as the bundle's example
        sets[1].insert(0, _OPENING)
    source = checkpoints.resolve(model, step.root)
    step.subject = source.subject(step, precision="fp32")
    source.take_folder(step)
    paths = [folder / "calibration.npz", folder / "held_out.npz"]
    key = content_key(
        model=source.hashes(step),
        texts=sets,
        rows=rows,
        paths=[str(path) for path in paths],
        versions=[machine.package_version(name) for name in ("torch", "transformers")],
    )

    def build() -> tuple[list[Path], None]:
        _record(step, source, sets, paths, rows)
        return paths, None

    step.cached(key, build)

    calibration, held_out = (Activations.read(path) for path in paths)
    shared = set(calibration.digests()) & set(held_out.digests())
    step.count = CaseCount(len(held_out.x), len(held_out.x))
    step.checks += [
        Check("held_out_rows", len(held_out.x), ">=", MIN_ROWS),
        Check("rows_in_both_sets", len(shared), "==", 0),
    ]
    step.fields.update(calibration_rows=len(calibration.x), held_out_rows=len(held_out.x))
    if len(held_out.x) < rows:
        step.notes.append(f"The texts gave {len(held_out.x)} held-out rows, not {rows}. Add texts.")


def _spread(items: Sequence[Any], most: int) -> list[Any]:
    count = min(most, len(items))
    return [items[place * len(items) // count] for place in range(count)]


def pick_positions(sets: Sequence[Sequence[list[int]]], rows: int) -> list[Picks]:
    """Spread `rows` positions over each set of texts.

    Texts that open alike give the same rows, so each run of opening tokens counts only once.
    """
    seen: set[tuple[int, ...]] = set()
    picks = []
    for texts in sets:
        fresh = []
        for number, tokens in enumerate(texts):
            for position in range(len(tokens)):
                if (opening := tuple(tokens[: position + 1])) not in seen:
                    seen.add(opening)
                    fresh.append((number, position))
        kept: dict[int, list[int]] = {}
        for number, position in _spread(fresh, rows):
            kept.setdefault(number, []).append(position)
        picks.append([(texts[number][: at[-1] + 1], at) for number, at in kept.items()])
    return picks


def _record(
    step: Step, source: checkpoints.Source, sets: list[list[str]], paths: list[Path], rows: int
) -> None:
    say(f"loading {source.name}")
    quiet = partial(chatter_to, step.log())
    limit = min(MAX_TOKENS, source.config.positions or MAX_TOKENS)
    with quiet():
        model, tokenizer = LanguageModel(source, quiet), load_tokenizer(source)
        tokens = [[tokenizer(t[: 64 * limit])["input_ids"][:limit] for t in s] for s in sets]
    if sets[1][0] == _OPENING:  # first, or a text that opens alike would take its rows away
        picks = pick_positions(tokens[::-1], rows)[::-1]
    else:
        picks = pick_positions(tokens, rows)
    if min(sum(len(at) for _, at in chosen) for chosen in picks) < MIN_ROWS:
        raise StepError(f"the texts give under {MIN_ROWS} tokens for a set. Give longer texts.")
    with progress("texts", sum(map(len, picks))) as advance:
        for path, chosen in zip(paths, picks, strict=True):
            x, logits = [], []
            for ids, positions in chosen:
                states = model.states(ids)
                x.append(states["unnormed"][positions])
                logits.append(states["logits"][positions])
                advance(1)
            Activations(path, np.concatenate(x)[:, None, None], np.concatenate(logits)).write()
