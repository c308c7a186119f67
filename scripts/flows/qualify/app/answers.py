"""Choose the README's code that goes from a sample to the answer of a task."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from edgeproof.compare.queries import THRESHOLD
from flows.bundle.app import example
from flows.models import tasks
from flows.models.generation import HIDDEN
from flows.models.parts import Part
from flows.models.pretrained import Pretrained

# The examples that follow the run of the graph, for the tasks that need no setting.
_BY_TASK = {
    tasks.EMBEDDING.name: ["embedding"],
    "reranking": ["numbers"],
    "regression": ["numbers"],
    "multi-label classification": ["labels", "sigmoid", "best_labels"],
    "token classification": ["labels", "token_labels"],
    tasks.SEGMENTATION.name: ["pixel_labels"],
    tasks.DEPTH.name: ["depth"],
}


def code(model: Pretrained, parts: Sequence[Part], app: Path, suffix: str) -> list[str]:
    """`suffix` is that of the graphs' files."""
    has_own_file = (app / "tokenizer.json").is_file()
    decode = example("decode_ids" if has_own_file else "decode_ids_by_library")
    sample = example(f"sample_{_kind_of_sample(model)}")
    if len(parts) == 1:
        run = example("run_graph", GRAPH=f"graph{suffix}")
        return [sample, run, *_answer(model, parts[0], decode)]
    if model.task is tasks.TWO_TOWERS:
        return [sample, example("picks", IMAGE_GRAPH=f"image{suffix}", TEXT_GRAPH=f"text{suffix}")]
    encode = example("encode", ENCODER=f"encoder{suffix}", DECODER=f"decoder{suffix}")
    return [sample, decode, encode, _decoder_step(*parts), example("generate")]


def _kind_of_sample(model: Pretrained) -> str:
    if model.task.name == "masked words":
        return "masked"
    if model.task.needs_pairs or model.task.name in ("reranking", "pair classification"):
        return "pair"
    return model.medium or "text"


def _answer(model: Pretrained, part: Part, decode: str) -> list[str]:
    task = model.task
    if task is tasks.DETECTION:
        return _detections(part)
    if task.labels == "class":
        scores = "softmax" if len(model.label_names) > 1 else "sigmoid"
        return [example("labels"), example(scores), example("best_labels")]
    if task is tasks.DEPTH and _adds_a_border(model.processor):
        return [example("depth_without_border")]
    if task.name == "question answering":
        return [decode, example("answer_span")]
    if task.name == "masked words":
        return [decode, example("masked_word", MASK_ID=int(model.tokenizer.mask_token_id))]
    if task.name == "speech recognition":
        blank = int(model.model.config.pad_token_id)
        if model.label_names:
            return [example("labels"), example("ctc_text", BLANK=blank)]
        return [example("ctc_labels", BLANK=blank)]
    return list(map(example, _BY_TASK.get(task.name, ["all_outputs"])))


def _detections(part: Part) -> list[str]:
    shares_a_softmax = "axis=None" not in (part.meanings or {})["logits"]
    return [
        example("labels"),
        example("softmax" if shares_a_softmax else "sigmoid"),
        example("detections", THRESHOLD=THRESHOLD, LAST_IS_NO_OBJECT=shares_a_softmax),
    ]


def _adds_a_border(processor: Any) -> bool:
    return "ZoeDepth" in type(processor).__name__ and bool(processor.do_pad)


def _decoder_step(encoder: Part, decoder: Part) -> str:
    feed = decoder.feeds.example
    if HIDDEN in (encoder.meanings or {}):
        return example("step_without_cache", WIDTH=feed["decoder_input_ids"].shape[1])
    _, heads, _, size = feed["past_key_values.0.key"].shape
    return example("step_with_cache", EMPTY_CACHE=(1, heads, 0, size))
