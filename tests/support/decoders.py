"""Tiny seeded chat models, their exports by the real exporters, and the check that users run."""

import shutil
from pathlib import Path

from support.row_models import save_model
from support.steps import read_report, run_script

CACHE_FAULTS = (
    "position", "stale", "layer not carried", "lost token", "mask", "swapped", "nothing carried",
)  # fmt: skip
# Like SmolLM2's, it writes the start token itself, and takes a content only as a string.
TEMPLATE = (
    "{% for m in messages %}{{ '<s>' + m['role'] + '\n' + m['content'] + '</s>\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<s>assistant\n' }}{% endif %}"
)


def save_chat_model(folder, family="llama", template=TEMPLATE, **changes):
    import tokenizers
    import transformers

    sizes = {"hidden_size": 64, "intermediate_size": 128, "max_position_embeddings": 192}
    ids = {"bos_token_id": 256, "eos_token_id": 257, "pad_token_id": 258}
    save_model(folder, family, **{**sizes, **ids, "vocab_size": 288, **changes})
    stored = tokenizers.Tokenizer.from_file(str(Path(folder, "tokenizer.json")))
    stored.decoder = tokenizers.decoders.ByteLevel()
    stored.add_special_tokens(["<s>", "</s>", "<pad>"])
    stored.add_tokens([f"<word {n}>" for n in range(29)])
    tokens = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>"}
    tokenizer = transformers.GPT2Tokenizer(
        tokenizer_object=stored, chat_template=template, unk_token=None, **tokens
    )
    tokenizer.save_pretrained(folder)
    return Path(folder)


def export(model, runtime, precision, root):
    flags = "--model", model, "--runtime", runtime, "--precision", precision, "--root", root
    assert run_script("export_decode.py", *flags, "--output-dir", root / "graph").returncode == 0
    return root / "graph" / ("model.onnx" if runtime == "onnx" else "model.litertlm")


def record(model, root, *flags):
    assert run_script("record_decode.py", "--model", model, "--root", root, *flags).returncode == 0
    return next(Path(root).glob("results/*/*.npz"))


def copied(graph, folder="copy"):
    return shutil.copytree(graph.parent, Path(folder)) / graph.name


def check(graph, reference, *flags, fault=None):
    """The exit code, and the report. `reference` may also be a model's folder."""
    against = "--model" if Path(reference).is_dir() else "--reference"
    env = fault and {
        "CACHE_FAULT": fault,
        "PYTHONPATH": str(Path(__file__).with_name("cache_faults")),
    }
    words = "--graph", graph, against, reference, "--report", "r.json", "--threads", 1
    return run_script("check_decode.py", *words, *flags, env=env).returncode, read_report("r.json")
