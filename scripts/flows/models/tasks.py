"""What each kind of model is for. A task says how to feed it and what its outputs mean, and so how
they are scored. A new task is an entry of TASKS."""

import re
import shlex
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from edgeproof.errors import StepError, require
from edgeproof.storage import strict_json
from flows.sources.checkpoints import Source


@dataclass(frozen=True)
class Draft:
    """One of the built-in sentences, and what a task may make of it."""

    number: int
    text: str
    other: str
    mask: str

    @property
    def words(self) -> list[str]:
        return self.text.split()

    @property
    def start(self) -> str:
        return " ".join(self.words[: len(self.words) // 2 + 2])


Texts = tuple[str, str | None]
_PLACES = (
    "in Lisbon", "said the BBC", "at the Venice Film Festival", "wrote Le Monde in Paris",
    "in New South Wales",
)  # fmt: skip
_REQUESTS = (
    "Translate English to German: ", "Summarize: ", "Is this review positive or negative? ",
)  # fmt: skip


def _with_a_place(draft: Draft) -> Texts:
    return f"{draft.text.rstrip('.')}, {_PLACES[draft.number % len(_PLACES)]}.", None


def _masked(draft: Draft) -> Texts:
    words = draft.words
    words[len(words) // 2] = draft.mask
    return " ".join(words), None


def _request(draft: Draft) -> Texts:
    return _REQUESTS[draft.number % len(_REQUESTS)] + draft.text, None


def _query(draft: Draft) -> Texts:
    return draft.start, draft.other if draft.number % 2 else f"{draft.other} {draft.text}"


def _pair(draft: Draft) -> Texts:
    return draft.text, draft.other if draft.number % 2 else draft.start


def _question(draft: Draft) -> Texts:
    return f"What is said of {' '.join(draft.words[:3])}?", f"{draft.other} {draft.text}"


def _labels(source: Source) -> list[str]:
    named = source.config.values.get("id2label") or {0: 0, 1: 1}
    return [str(label).lower() for label in dict(named).values()]


def _is_cross_encoder(source: Source) -> bool:
    marks = " ".join([source.name, *source.config.values])
    named = re.search("rerank|cross.encoder|sbert_ce|sentence_transformers", marks, re.I)
    return bool(named) or _library_type(source) == "CrossEncoder"


def _ranks(source: Source) -> bool:
    return len(_labels(source)) == 1 and _is_cross_encoder(source)


def _takes_pairs(source: Source) -> bool:
    return _is_cross_encoder(source) or bool(re.search("entail|equivalent", str(_labels(source))))


def _problem(kind: str) -> Callable[[Source], bool]:
    return lambda source: source.config.values.get("problem_type") == kind


def _has_encoder(source: Source) -> bool:
    values = source.config.values
    return bool(values.get("is_encoder_decoder", "text_config" not in values))


def _sees_and_reads(source: Source) -> bool:
    return {"text_config", "vision_config"} <= source.config.values.keys()


def _has_two_towers(source: Source) -> bool:
    if not _sees_and_reads(source):
        return False
    model = getattr(require("transformers", "torch"), source.config.architecture, None)
    return hasattr(model, "get_text_features")


@dataclass(frozen=True, eq=False)
class Task:
    name: str
    architectures: str  # a pattern for the end of the class's name
    # By output; with none, all are values. `{key}` stands for a value of the config.
    meanings: Mapping[str, str] = field(default_factory=dict)
    applies: Callable[[Source], bool] = lambda source: True
    texts: Callable[[Draft], Texts] = lambda draft: (draft.text, None)  # the built-in ones
    samples: int = 192  # how many of those
    longest: int | None = None  # of those, where each token has a whole vocabulary of logits
    needs_pairs: bool = False
    fixed_batch: int = 1  # on LiteRT
    labels: str | None = None  # what the user's are: a kind that `compare/scores.py` knows


_LOGITS, _TEXT = {"logits": "logits"}, "ForSequenceClassification"
_ANY = "For(Sequence|Image|Audio)Classification(WithTeacher)?"
EMBEDDING = Task("sentence embeddings", "", {"sentence_embedding": "embedding"}, samples=463)
GENERATION = Task(
    "encoder and decoder",
    "ForConditionalGeneration|EncoderDecoderModel|MTModel|T5WithLMHeadModel",
    applies=_has_encoder,
    texts=_request,
    samples=12,
    longest=64,
    labels="transcript",
)
DETECTION = Task(
    "object detection",
    "ForObjectDetection",
    {"logits": "detections,boxes=pred_boxes", "pred_boxes": "intermediate"},
    lambda source: "text_config" not in source.config.values,
    labels="boxes",
)
SEGMENTATION = Task(
    "segmentation", "ForSemanticSegmentation", {"logits": "segmentation,axis=1"}, labels="mask"
)
DEPTH = Task("depth", "ForDepthEstimation", {"predicted_depth": "depth"})
BY_PLACE = (DETECTION, SEGMENTATION, DEPTH)  # their answers say where in the picture
TWO_TOWERS = Task("image and text embeddings", "Model", applies=_has_two_towers, samples=48)
MASKED_WORDS = Task(
    "masked words",
    "ForMaskedLM|(Flaubert|XLM)WithLMHeadModel",
    _LOGITS,
    texts=_masked,
    samples=18,
    longest=64,
)
CAUSAL = Task("causal language model", "ForCausalLM|LMHeadModel", _LOGITS, samples=18, longest=64)
VALUES = Task("plain values", "", samples=48)
# The first that fits is the model's.
TASKS = (
    GENERATION,
    *BY_PLACE,
    TWO_TOWERS,
    Task("reranking", _TEXT, {"logits": "scores"}, _ranks, _query, fixed_batch=4, labels="number"),
    Task("regression", _ANY, {"logits": "values"}, _problem("regression"), labels="number"),
    Task(
        "multi-label classification",
        _ANY,
        {"logits": "logits,axis=none"},
        _problem("multi_label_classification"),
        labels="classes",
    ),
    Task("pair classification", _TEXT, _LOGITS, _takes_pairs, _pair, labels="class"),
    Task("sequence classification", _TEXT, _LOGITS, labels="class"),
    Task("classification", _ANY, _LOGITS, labels="class"),
    Task(
        "speech recognition",
        "ForCTC",
        {"logits": "logits,blank={pad_token_id}"},
        labels="transcript",
    ),
    Task(
        "token classification",
        "ForTokenClassification",
        _LOGITS,
        texts=_with_a_place,
        labels="tags",
    ),
    Task(
        "question answering",
        "(?<!Visual)(?<!Document)ForQuestionAnswering",
        {"start_logits": "logits", "end_logits": "logits"},
        texts=_question,
        samples=96,
        needs_pairs=True,
    ),
    MASKED_WORDS,
    CAUSAL,
    Task(
        "features",
        "Model",
        {"last_hidden_state": "embedding", "pooler_output": "embedding"},
        samples=48,
    ),
    VALUES,
)


def _library_type(source: Source) -> str:
    path = source.folder / "config_sentence_transformers.json"
    settings = strict_json.read(path) if path.is_file() else {}
    return str(settings.get("model_type") or "") if isinstance(settings, dict) else ""


def sentence_modules(source: Source) -> list[dict[str, Any]]:
    """Those that sentence-transformers runs; none for a model that is not one of its own."""
    listed = strict_json.read(path) if (path := source.folder / "modules.json").is_file() else []
    if not isinstance(listed, list) or not all(isinstance(module, dict) for module in listed):
        raise StepError(f"{path} lists no modules. Save the model again.")
    return listed


def task_of(source: Source) -> Task:
    modules, kind = sentence_modules(source), _library_type(source)
    if len(modules) == 1 and str(modules[0].get("type")).endswith(".Transformer"):
        modules = []  # the transformers model is all there is
    if modules and kind not in ("", "SentenceTransformer"):
        raise StepError(
            f"{source.name} is a {kind} of several modules, which is not known. Load it in a "
            "function of yours, and give MODEL=<file>.py:<function>."
        )
    if modules:
        return EMBEDDING
    architecture = source.config.architecture
    task = next(
        task
        for task in TASKS
        if re.search(f"({task.architectures})$", architecture) and task.applies(source)
    )
    if "modules.json" in source.unknown and task.name in ("features", "masked words"):
        raise StepError(
            f"{source.name} is cached in part, and the hub cannot be reached, so it is unknown "
            "whether it has a modules.json with a pooling. Run this once with the network; or, "
            f"for the bare model, give MODEL={source.folder}."
        )
    return task


def refuse_without_a_path(source: Source) -> None:
    """As plain values, it would be a graph that no application could generate with."""
    architecture = source.config.architecture
    if task_of(source) is VALUES and architecture.endswith("ForConditionalGeneration"):
        raise StepError(
            f"{source.name} is a {architecture}, and vision-language models are not exported yet. "
            "Check an export of its decoder with `make decode-check GRAPH=`, and of its encoder "
            "with MODEL=<file>.py:<function>."
        )


def qualify_instead(source: Source, expected: str) -> StepError:
    task = task_of(source)
    target = "decode-check" if task is CAUSAL else "qualify"
    return StepError(
        f"{source.name} is no {expected}: it is a {source.config.architecture}, for "
        f"{task.name}. Run `make {target} MODEL={shlex.quote(source.given)}`."
    )
