"""Export with litert-torch's `export_hf`, and give the package the prompts of transformers."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from edgeproof.console import chatter_to
from edgeproof.errors import require
from edgeproof.steps.step import Step
from edgeproof.storage.files import atomic_path
from flows.inputs.texts import Text
from flows.sources.checkpoints import Source
from flows.sources.loading import load_tokenizer
from flows.toolchains.litert import int4, shims
from flows.toolchains.protocol import DecoderExporter, DecoderJob
from flows.toolchains.rounding import tuning

RECIPES = {"fp32": "", "int8": "dynamic_wi8_afp32", "int4": ""}  # that last one is ours
_LONGEST_PREFILL = 128
# The engine gives a message's content as a list of parts, and most templates take a string.
_CONTENT_AS_TEXT = (
    "{%- set plain = namespace(messages=[]) -%}{%- for m in messages -%}"
    "{%- if m.content is string -%}{%- set plain.messages = plain.messages + [m] -%}{%- else -%}"
    "{%- set text = m.content | map(attribute='text') | join -%}"
    "{%- set plain.messages = plain.messages + [dict(m, content=text)] -%}"
    "{%- endif -%}{%- endfor -%}{%- set messages = plain.messages -%}"
)


class LiteRTLMExporter(DecoderExporter):
    file_name = "model.litertlm"
    packages = ("litert-torch", "litert-lm-builder", "ai-edge-quantizer")

    def refuse_folder(self, folder: Path) -> None:
        """It writes one file, and replaces no other."""

    def export(self, step: Step, job: DecoderJob) -> None:
        assert job.slots
        with chatter_to(step.log()), atomic_path(job.graph) as partial:
            _export(job.source, job.precision, job.slots, partial, step.scratch(), job.records)

    def recipe(self, source: Source, precision: str) -> str:
        return RECIPES[precision] or tuning.RECIPE


def _export(
    source: Source, precision: str, slots: int, output: Path, work: Path, records: Sequence[Text]
) -> None:
    shims.hide_kernels()
    # First, as the exporter changes the model's classes.
    tuned = tuning.tune(source, records, int4.STORAGE) if precision == "int4" else None
    exporter = shims.import_without_tensorflow()
    tokenizer, template = load_tokenizer(source), None
    starts = _engine_adds_start_token(tokenizer)
    if tokenizer.chat_template:
        # The engine renders `bos_token` as nothing, and counts on adding that token itself.
        start = (
            "" if starts else f"{{%- set bos_token = {json.dumps(tokenizer.bos_token or '')} -%}}"
        )
        template = work / "template.jinja"
        template.write_text(
            start + _CONTENT_AS_TEXT + tokenizer.get_chat_template(), encoding="utf-8"
        )
    exporter.export(
        str(source.folder),
        str(work),
        prefill_lengths=[min(_LONGEST_PREFILL, max(slots // 4, 2))],
        cache_length=slots,
        quantization_recipe=RECIPES[precision],
        jinja_chat_template_override=template and str(template),
    )
    package = work / "model.litertlm"
    if starts and not tuned:
        package.rename(output)
        return
    builder = require("litert_lm_builder.litertlm_builder", "litert-decode")
    listing = Path(builder.unpack(str(package), str(package.with_suffix(""))))
    if not starts:
        _remove_start_token(builder, listing.with_name("LlmMetadataProto.pbtext"))
    if tuned:
        graph = next(listing.parent.glob("*prefill_decode*.tflite"))
        int4.write(graph, work, tuned, source.weight_files).replace(graph)
    builder.pack(str(listing), str(output))


def _engine_adds_start_token(tokenizer: Any) -> bool:
    """Whether it must. The exporter also asks for one where the template writes its own."""
    if not tokenizer.chat_template:
        return bool(tokenizer("x").input_ids[:1] == [tokenizer.bos_token_id])
    chat = [{"role": "user", "content": "x"}]
    written, without = (
        tokenizer.apply_chat_template(chat, tokenize=False, bos_token=start)
        for start in (tokenizer.bos_token or "", "")
    )
    return bool(tokenizer.bos_token and written == tokenizer.bos_token + without)


def _remove_start_token(builder: Any, stored: Path) -> None:
    text_format = require("google.protobuf.text_format", "litert-decode")
    metadata = builder.llm_metadata_pb2.LlmMetadata()
    text_format.Parse(stored.read_text(encoding="utf-8"), metadata)
    metadata.ClearField("start_token")
    stored.write_text(text_format.MessageToString(metadata), encoding="utf-8")
