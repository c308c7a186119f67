"""What each kind of transformers model is for. A new task is an entry of TASKS."""

import re
import shlex
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from edgeproof.errors import StepError
from edgeproof.storage import strict_json
from flows.models.hub import Source


@dataclass(frozen=True)
class Task:
    name: str
    architectures: str  # a pattern for the end of the class's name
    meanings: Mapping[str, str] = field(
        default_factory=dict
    )  # by output; with none, all are values
    texts: str = "sentences"  # the built-in ones that suit it: see samples.py
    samples: int = 192  # how many of those
    fixed_batch: int = 1  # on LiteRT


_LOGITS = {"logits": "logits"}
EMBEDDING = Task("sentence embeddings", "", {"sentence_embedding": "embedding"}, samples=463)
RERANKING = Task("reranking", "", {"logits": "scores"}, "queries", fixed_batch=4)
PAIRS = Task("pair classification", "", _LOGITS, "pairs")
SEQUENCES = Task("sequence classification", "ForSequenceClassification", _LOGITS)
GENERATION = Task("encoder and decoder", "", texts="requests", samples=12)
CTC = Task("speech recognition", "ForCTC", _LOGITS)
CAUSAL = Task("causal language model", "ForCausalLM|LMHeadModel")
VALUES = Task("plain values", "", samples=48)
TASKS = (
    SEQUENCES,
    CTC,
    CAUSAL,
    Task("token classification", "ForTokenClassification", _LOGITS, "places"),
    Task(
        "question answering",
        "(?<!Visual)(?<!Document)ForQuestionAnswering",
        {"start_logits": "logits", "end_logits": "logits"},
        "questions",
        samples=96,
    ),
    Task("masked words", "ForMaskedLM", _LOGITS, "masked", samples=18),
    Task("classification", "For(Image|Audio)Classification(WithTeacher)?", _LOGITS),
    Task(
        "features",
        "(?<!LMHead)Model",
        {"last_hidden_state": "embedding", "pooler_output": "embedding"},
        samples=48,
    ),
)


def read_config(source: Source) -> dict[str, Any]:
    config = strict_json.read(path := source.folder / "config.json")
    if not isinstance(config, dict):
        raise StepError(f"{path} is no model's config. Write it with save_pretrained().")
    return config


def architecture_of(config: dict[str, Any]) -> str:
    named = config.get("architectures")
    return str(named[0]) if isinstance(named, list) and named else "AutoModel"


def pooling_modules(source: Source) -> list[dict[str, Any]]:
    """Those that sentence-transformers runs after the model itself; none for any other model."""
    listed = strict_json.read(path) if (path := source.folder / "modules.json").is_file() else []
    modules = [m for m in listed if isinstance(m, dict)][1:] if isinstance(listed, list) else []
    return modules if any(str(m.get("type")).endswith("Pooling") for m in modules) else []


def task_of(source: Source) -> Task:
    config = read_config(source)
    architecture = architecture_of(config)
    if pooling_modules(source):
        return EMBEDDING
    generates = re.search("ForConditionalGeneration|EncoderDecoderModel|MTModel", architecture)
    if generates and config.get("is_encoder_decoder", "text_config" not in config):
        return GENERATION
    task = next((t for t in TASKS if re.search(f"({t.architectures})$", architecture)), VALUES)
    if task is not SEQUENCES:
        return task
    labels = [str(label).lower() for label in dict(config.get("id2label") or {0: 0, 1: 1}).values()]
    marks = [source.name, *config]
    crossed = any(
        re.search("rerank|cross.encoder|sbert_ce|sentence_transformers", mark, re.I)
        for mark in marks
    )
    if len(labels) == 1 and (crossed or config.get("type_vocab_size") == 2):
        return RERANKING
    return (
        PAIRS
        if crossed or any("entail" in label or "equivalent" in label for label in labels)
        else task
    )


def qualify_instead(source: Source, expected: str) -> StepError:
    task = task_of(source)
    target = "decode-check" if task is CAUSAL else "qualify"
    model = shlex.quote(source.name if source.revision else str(source.folder))
    return StepError(
        f"{source.name} is no {expected}: it is a {architecture_of(read_config(source))}, for "
        f"{task.name}. Run `make {target} MODEL={model}`."
    )
