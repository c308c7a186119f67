"""Real models as sound graphs, on both runtimes and at several precisions, with their inputs.

`python corpus.py MODEL FOLDER` builds one, in a process of its own, as converters keep memory.
"""

import io
import subprocess
import sys
import wave
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

REPO = Path(__file__).resolve().parents[2]
SENTENCES = (REPO / "scripts/samples/sentences.txt").read_text("utf-8").splitlines()[::7]
CASES = 4


def texts(name, pairs=False, size=4):
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    for case in range(CASES):
        batch = SENTENCES[8 * case : 8 * case + 8]
        given = (batch[:4], batch[4:]) if pairs else (batch[:size],)
        padded = {"padding": "max_length", "truncation": True, "max_length": 48 if pairs else 24}
        yield dict(tokenizer(*given, return_tensors="pt", **padded))


def photos(name):
    """Crops of the public-domain portrait that Matplotlib ships."""
    import transformers
    from matplotlib import cbook
    from PIL import Image

    processor = transformers.AutoProcessor.from_pretrained(name)
    photo = Image.open(cbook.get_sample_data("grace_hopper.jpg"))
    for box in ((0, 0, 512, 600), (130, 20, 400, 330), (0, 0, 200, 400), (150, 300, 512, 600)):
        yield dict(processor(images=photo.crop(box), return_tensors="pt"))


def speech(name):
    """Three seconds of espeak-ng's voice, at 16 kHz."""
    import transformers

    extractor = transformers.AutoFeatureExtractor.from_pretrained(name)
    for sentence in SENTENCES[: CASES - 1]:
        said = subprocess.check_output(["espeak-ng", "--stdout"], input=sentence.encode())
        with wave.open(io.BytesIO(said)) as clip:
            samples = np.frombuffer(clip.readframes(10**6), np.int16) / 2**15
            places = np.arange(48000) * clip.getframerate() / 16000
        audio = np.interp(places, np.arange(len(samples)), samples, right=0)
        yield dict(extractor(audio, sampling_rate=16000, return_tensors="pt"))


@dataclass(frozen=True)
class Model:
    name: str
    loader: str
    output: str
    inputs: Callable
    held_out: bool  # the limits were set without looking at it
    part: str = ""


MODELS = {
    "reranker": Model(
        "cross-encoder/ms-marco-MiniLM-L6-v2",
        "AutoModelForSequenceClassification",
        "logits",
        lambda name: texts(name, pairs=True),
        False,
    ),
    "whisper": Model(
        "openai/whisper-tiny", "AutoModel", "last_hidden_state", speech, False, "encoder"
    ),
    "dinov2": Model("facebook/dinov2-small", "AutoModel", "last_hidden_state", photos, False),
    "distilgpt2": Model(
        "distilbert/distilgpt2",
        "AutoModelForCausalLM",
        "logits",
        lambda name: texts(name, size=1),
        False,
    ),
    "minilm": Model(
        "sentence-transformers/all-MiniLM-L6-v2", "AutoModel", "last_hidden_state", texts, True
    ),
    "resnet": Model(
        "microsoft/resnet-50", "AutoModelForImageClassification", "logits", photos, True
    ),
    "ner": Model("dslim/bert-base-NER", "AutoModelForTokenClassification", "logits", texts, True),
    "wav2vec2": Model("facebook/wav2vec2-base-960h", "AutoModelForCTC", "logits", speech, True),
}


def load(model):
    """The module, which takes keyword tensors and gives one named output, and its cases."""
    import torch
    import transformers

    inner = getattr(transformers, model.loader).from_pretrained(
        model.name, dtype=torch.float32, attn_implementation="eager"
    )
    inner.config.use_cache = False

    class Named(torch.nn.Module):
        def forward(self, **inputs):
            return {model.output: self.inner(**inputs)[model.output]}

    module = Named()
    module.inner = getattr(inner, model.part) if model.part else inner
    return module.eval().requires_grad_(False), list(model.inputs(model.name))


def to_onnx(module, example, output, folder):
    import onnx
    import torch
    from onnxruntime.quantization import quantize_dynamic
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer
    from onnxruntime.transformers.float16 import convert_float_to_float16
    from onnxruntime.transformers.onnx_model import OnnxModel

    fp32 = folder / "fp32.onnx"
    program = torch.onnx.export(
        module, kwargs=example, input_names=list(example), output_names=[output], opset_version=21
    )
    graph = program.model_proto
    del graph.graph.value_info[:]
    onnx.save(graph, fp32)
    halved = convert_float_to_float16(onnx.load(fp32), keep_io_types=True)
    OnnxModel(halved).topological_sort()
    onnx.save(halved, folder / "fp16.onnx")
    operators = [node.op_type for node in graph.graph.node]
    if "MatMul" not in operators:
        return quantize_statically(fp32, folder / "int8.onnx", example)
    quantize_dynamic(fp32, folder / "int8.onnx", ["MatMul"], **int8_options())
    blocks = MatMulNBitsQuantizer(onnx.load(fp32), block_size=32, is_symmetric=True)
    blocks.process()
    if any(node.op_type == "MatMulNBits" for node in blocks.model.nodes()):  # it skips Gemm
        blocks.model.save_model_to_file(str(folder / "int4.onnx"))


def int8_options():
    """As onnxruntime's manual asks: 7-bit weights where sums of 8-bit ones would saturate."""
    from edgeproof.machine import cpu

    return {"per_channel": True, "reduce_range": "AVX512VNNI" not in cpu()["features"]}


def quantize_statically(source, target, example):
    from onnxruntime.quantization import CalibrationDataReader, quantize_static

    feeds = iter([{name: values.numpy() for name, values in example.items()}])

    class Reader(CalibrationDataReader):
        def get_next(self):
            return next(feeds, None)

    quantize_static(source, target, Reader(), **int8_options())


def to_litert(module, example, folder):
    import litert_torch
    from ai_edge_quantizer import quantizer, recipe

    fp32 = folder / "fp32.tflite"
    litert_torch.convert(module, sample_kwargs=example).export(str(fp32))
    job = quantizer.Quantizer(fp32.read_bytes())
    every = quantizer.qtyping.TFLOperationName.ALL_SUPPORTED
    job.add_weight_only_config(".*", every, num_bits=16, algorithm_key="float_casting")
    (folder / "fp16.tflite").write_bytes(job.quantize().quantized_model)
    job = quantizer.Quantizer(fp32.read_bytes(), recipe.dynamic_wi8_afp32())
    (folder / "int8.tflite").write_bytes(job.quantize().quantized_model)


def build(model, folder):
    """Each step is skipped if its last file is there."""
    import edgeproof

    folder.mkdir(parents=True, exist_ok=True)
    module, cases = load(model)
    if not (folder / "reference.model.safetensors").exists():
        edgeproof.record_reference(module, cases, folder / "reference.npz")
    if not (folder / "int8.onnx").exists():
        to_onnx(module, cases[0], model.output, folder)
    if not (folder / "int8.tflite").exists():
        to_litert(module, cases[0], folder)


if __name__ == "__main__":
    build(MODELS[sys.argv[1]], Path(sys.argv[2]))
