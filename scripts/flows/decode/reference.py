"""What transformers gives for some chats and one long text: all that a check needs of the model."""

import re
import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from edgeproof.compare.cases import Cases
from edgeproof.errors import StepError
from edgeproof.graphs.kv_cache import Decoder
from edgeproof.storage import strict_json
from edgeproof.storage.arrays import ArrayFile, Arrays
from edgeproof.storage.files import HashedFile, existing_file
from edgeproof.storage.folders import Origin
from edgeproof.storage.keys import code_key, content_key, named
from edgeproof.storage.strict_json import field
from flows.models import DEFAULT_MODEL
from flows.sources import checkpoints
from flows.sources.families import Config

FORMAT = 1
WATCHED, BANDS = 256, 64  # see compare/tokens.py
LOG_PROBS = "log_probs"
SAMPLES = Path(__file__).resolve().parents[2] / "samples"
CHATS, LONG_TEXT = SAMPLES / "chats.jsonl", SAMPLES / "records.jsonl"
DEFAULT_STEPS = 512
FITTED = slice(2, 96, 3)  # the user's records on which an int4 export is tuned
_CAP = 2048  # tokens, where neither the graph nor a flag ends the context sooner
_PAST_THE_WINDOW = 256
_WINDOW, _FEWEST_WINDOWS = 64, 8
_REMEDY = "Record it again with record_decode.py."


@dataclass(frozen=True)
class Plan:
    """What is to be recorded, and where its content puts it."""

    source: checkpoints.Source
    records: Path
    context: int
    windows: list[tuple[int, int]]  # of the long text: the positions that are decoded
    inputs: list[HashedFile]
    path: Path
    column: str | None
    embeddings: bool = False  # the graph takes them, in place of tokens
    left_out: tuple[str, ...] = ()  # what the model has, and no check can reach

    @classmethod
    def of(cls, flags: Any, decoder: Decoder | None) -> "Plan":
        name = model_name(flags)
        source = checkpoints.resolve(flags.model or DEFAULT_MODEL, flags.root)
        records = existing_file(flags.records or CHATS)
        ends = (decoder.layout.slots, decoder.positions) if decoder else (None, None)
        if decoder and decoder.layout.wraps and source.config.slides_within(ends[0] or 0):
            ends = None, decoder.positions
        context = context_of(source.config, *ends, flags.context)
        left_out: tuple[str, ...] = ()
        if (switch := source.config.rope_switch) and context > switch:
            context, left_out = switch, (f"positions past {switch}, where LongRoPE changes all",)
        embeddings = bool(decoder and decoder.layout.takes_embeddings)
        if context < 16:
            raise StepError(f"a context of {context} tokens shows too little. Give 16 or more.")
        windows = decoded_windows(context, flags.steps or DEFAULT_STEPS, source.config.window)
        inputs = [HashedFile.of(path) for path in (*source.files(), records)]
        key = content_key(
            inputs=[named(inputs[:-1], source.folder), inputs[-1]],
            column=flags.text_column,
            windows=windows,
            name=source.name,
            embeddings=embeddings,
            clock=clock_of(source.folder),
            code=[code_key(), LONG_TEXT, CHATS],
        )
        folder = Origin.of_model(source.given, flags.root).folder(flags.root, name)
        path = folder / f"decode_reference_{key[:12]}.npz"
        more = flags.text_column, embeddings, left_out
        return cls(source, records, context, windows, inputs, path, *more)


def clock_of(folder: Path) -> dict[str, str]:
    """What a chat template would write now, for each form in which it asks for the time."""
    files = [*folder.glob("*.jinja"), *folder.glob("tokenizer_config.json")]
    text = "".join(file.read_text("utf-8", "replace") for file in files)
    forms = re.findall(r"""strftime_now\(\s*\\?['"]([^'"\\]*)""", text)
    return {form: time.strftime(form) for form in forms}


def is_our_export(graph: Path | None, root: Path) -> bool:
    return not graph or graph.resolve().is_relative_to((root / "cache" / "graphs").resolve())


def model_name(flags: Any) -> str | None:
    """--name is the model's; but beside a graph of the user's own, it is that graph's."""
    return flags.name if is_our_export(flags.graph, flags.root) else None


def context_of(config: Config, slots: int | None, allowed: int | None, asked: int | None) -> int:
    """How far a check goes: to the end of a fixed cache, or else of the model or of the cap."""
    if slots:
        return min(slots, asked or slots)
    most = min(filter(None, (config.positions, allowed)), default=1 << 30)
    window = config.window if config.window and config.window < most else 0
    return min(most, asked or max(_CAP, window + _PAST_THE_WINDOW))


def decoded_windows(context: int, steps: int, sliding: int | None) -> list[tuple[int, int]]:
    """Every position, or `steps` of them: the first, the last, and some around a sliding window."""
    count = max(_FEWEST_WINDOWS, -(-min(steps, context) // _WINDOW))
    size = min(_WINDOW, -(-context // count))
    starts = np.linspace(0, context - size, count).round().astype(int).tolist()
    starts += [max(sliding - size // 2, 0)] if sliding and sliding < context else []
    windows, done = [], 0
    for start in sorted(starts):
        if (end := min(start + size, context)) > done:
            windows.append((max(start, done), done := end))
    return windows


@dataclass(frozen=True)
class Case:
    """Tokens from `start` on are scored. The first `prefilled` are prefilled, the rest decoded."""

    id: str
    stored: str  # the prefix of its arrays
    start: int
    prefilled: int
    text: str = ""  # the start of the user's own


@dataclass(frozen=True)
class Prompt:
    """One that is answered greedily: by PyTorch, by the graph and by the engine."""

    id: str
    ids: list[int]
    messages: list[dict[str, str]] | None
    text: str  # the last message, or the whole of a plain text
    answer_ids: list[int]
    answer: str
    cut: bool = False  # to fit the context, so that its ids are not those of its words


class DecodeReference(Cases):
    def __init__(self, arrays: ArrayFile) -> None:
        self.path, self._arrays, self.output_names = arrays.path, arrays, [LOG_PROBS]
        if "about" not in arrays.names:
            raise StepError(f"{self.path} is no reference of a language model. {_REMEDY}")
        about = self._json("about")
        if field(about, "format", int, self.path) != FORMAT:
            raise StepError(f"{self.path} is of an unknown format. {_REMEDY}")
        self.model, self.revision = field(about, "model", str, self.path), about.get("revision")
        self.context, self.vocabulary = (
            field(about, k, int, self.path) for k in ("context", "vocabulary")
        )
        try:
            self.windows = [(int(start), int(end)) for start, end in about["windows"]]
            self.by_id = {case["id"]: Case(**case) for case in about["cases"]}
            self.prompts = [Prompt(**prompt) for prompt in about["prompts"]]
            self.stop_ids: list[int] = list(about["stop_ids"])
            # The tokenizer's and the template's ends of a turn. An earlier version kept none.
            self.turn_ends: list[int] | None = about.get("turn_ends")
            self.suppressed: list[int] = list(about.get("suppressed", ()))
            self.clock: dict[str, str] = dict(about.get("clock", {}))
            self.sample_text, self.sample_ids = about["sample"]
            self.cut: list[str] = list(about["cut"])
        except (LookupError, TypeError, ValueError):
            raise StepError(f"{self.path} is damaged. {_REMEDY}") from None
        self.cases, self._about = list(self.by_id), about
        self.has_embeddings, self.gives_embeddings = "embeddings" in arrays.names, False

    def completed(self, feed: Arrays, more: Sequence[int] = ()) -> Arrays:
        """With the embeddings of its tokens, and of those `more`, if the graph takes them."""
        if not self.gives_embeddings:
            return feed
        ids, rows = self._embeddings
        used = np.isin(ids, [*feed["token_ids"].ravel(), *more])
        return {**feed, "embedded_ids": ids[used], "embeddings": rows[used]}

    @cached_property
    def _embeddings(self) -> tuple[np.ndarray, np.ndarray]:
        return self._arrays["embedded_ids"], self._arrays["embeddings"]

    @property
    def is_of_another_time(self) -> bool:
        """Whether its prompts hold a date that has passed."""
        return any(time.strftime(form) != text for form, text in self.clock.items())

    @property
    def about(self) -> dict[str, Any]:
        return dict(self._about)

    def _json(self, name: str) -> Any:
        return strict_json.parse(self._arrays[name].tobytes(), self.path)

    def array(self, case: str, name: str) -> np.ndarray:
        return self._arrays[f"{self.by_id[case].stored}_{name}"]

    def output(self, case: str, name: str) -> np.ndarray:
        return self.array(case, name)

    def stated_meaning(self, name: str) -> dict[str, Any]:
        return {"kind": "values"}

    def where(self, case: str, name: str) -> str:
        return self.title(case)

    def samples(self, case: str) -> Sequence[str]:
        return [text] if (text := self.by_id[case].text) else []

    @cached_property
    def long_text(self) -> np.ndarray:
        return self._arrays["long_text"]

    @cached_property
    def _pieces(self) -> list[str]:
        return list(self._json("pieces"))

    def until_stop(self, ids: Sequence[int]) -> list[int]:
        return list(ids[: next((n for n, id_ in enumerate(ids) if id_ in self.ends), None)])

    @property
    def ends(self) -> set[int]:
        """Of an answer."""
        return {*self.stop_ids, *(self.turn_ends or ())}

    def shown(self, ids: Sequence[int]) -> str:
        """Near enough for people, with no tokenizer: a character of several tokens is lost."""
        return "".join(self._pieces[id_] for id_ in self.until_stop(ids))
