"""SmolLM2 in int4 on both runtimes, beside the last release's export and llama.cpp's Q4_K_M."""

import subprocess

import gguf
import numpy as np
import torch
import transformers
from measure import EARLIER_RELEASE, Result, cost, released_make

from edgeproof.backends import tokens
from edgeproof.backends.options import RunOptions
from edgeproof.backends.registry import read_decoder
from edgeproof.running.runner import Runner
from edgeproof.storage.arrays import ArrayFile
from flows.decode.answers import prompt_feed
from flows.decode.reference import BANDS, LOG_PROBS, DecodeReference
from flows.models import DEFAULT_MODEL
from flows.toolchains.registry import TOOLCHAINS
from support.steps import make_command, read_report

NAME = DEFAULT_MODEL.partition("/")[2]
MOST_KL = {"onnx": 0.12, "litert": 0.22}


def decoder_in(root, runtime):
    folder = root / f"cache/graphs/{NAME}/decode_{runtime}_int4"
    return read_decoder(folder / TOOLCHAINS[runtime].decoders.file_name)


def ms_a_token(decoder, folder):
    options = RunOptions(1, decoder=decoder.layout.describe())
    with Runner(decoder.graph, options, folder / "log") as runner:
        steps = runner.run(prompt_feed(list(range(100, 132)), generate=96)).outputs["step_seconds"]
    return 1000 * np.median(steps)


def in_q4_k_m(model, folder):
    """Puts llama.cpp's weights into the model, and returns the size of their file."""
    config, weights = model.config, dict(model.named_parameters())
    known = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    by_name = {known.get_name(name, (".weight",)): values for name, values in weights.items()}
    writer = gguf.GGUFWriter(folder / "f32.gguf", "llama")
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_vocab_size(config.vocab_size)
    for name, values in by_name.items():
        writer.add_tensor(name, values.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    words = "llama-quantize", "f32.gguf", "q4.gguf", "Q4_K_M"
    subprocess.run(words, cwd=folder, check=True, capture_output=True)
    for tensor in gguf.GGUFReader(folder / "q4.gguf").tensors:
        by_name[tensor.name].copy_(torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type)))
    return (folder / "q4.gguf").stat().st_size


def mean_kl(model, reference):
    found = []
    for case, spans in reference.by_id.items():
        ids = torch.tensor(reference.array(case, "tokens")[None, :-1].astype(int))
        logits = model(ids).logits[0, spans.start :].numpy()
        rows = zip(logits, reference.array(case, "watched"), strict=True)
        ours = np.stack([tokens.log_probabilities(*row, BANDS)[0] for row in rows])
        found.append(tokens.kl_divergence(reference.output(case, LOG_PROBS), ours))
    return np.concatenate(found).mean()


def run(folder):
    (earlier := folder / "earlier").mkdir(exist_ok=True)
    for runtime, most_kl in MOST_KL.items():
        words = f"RUNTIME={runtime}", "PRECISION=int4"
        cost(make_command("decode-check", *words), folder)
        cost(released_make(folder, "decode-export", *words, release=EARLIER_RELEASE), earlier)
        report = read_report(folder / f"results/{NAME}/decode_{runtime}_int4.json")
        assert report["proof"]["proven"]
        ours, plain = (decoder_in(root, runtime) for root in (folder, earlier))
        kl, name = report["against_transformers"]["kl_mean"], f"SmolLM2 in int4 on {runtime}"
        size = sum(file.stat().st_size for file in ours.graph.files) / 1e6
        yield Result(f"{name}, mean KL / its target", kl, most_kl, "", "<=", 1)
        yield Result(f"{name}, size / its target", size, 105, "MB", "<=", 1)
        times = (ms_a_token(decoder, folder) for decoder in (ours, plain))
        yield Result(f"{name}, speed-up on {EARLIER_RELEASE}", *times, "ms", ">=", 0.8)
        if runtime == "onnx":
            yield from beside_llama_cpp(folder, kl, size)


def beside_llama_cpp(folder, kl, size):
    """Its weights run in PyTorch, so only ours pays for rounded activations too."""
    model = transformers.AutoModelForCausalLM.from_pretrained(DEFAULT_MODEL, dtype=torch.float32)
    theirs = in_q4_k_m(model.requires_grad_(False), folder) / 1e6
    files = read_report(folder / f"results/{NAME}/decode_onnx_int4.json")["edgeproof"]["inputs"]
    (path,) = (folder / "results" / NAME / f["path"] for f in files if f["path"].endswith(".npz"))
    with ArrayFile(path) as arrays:
        their_kl = mean_kl(model, DecodeReference(arrays))
    yield Result("The same, mean KL / llama.cpp's Q4_K_M", kl, their_kl, "", "<", 1)
    yield Result("The same, size / llama.cpp's Q4_K_M", size, theirs, "MB", "<=", 1)
