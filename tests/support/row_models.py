"""Tiny seeded language models of each supported family, saved as a user's folder would be."""

import json
from pathlib import Path

import numpy as np

SIZES = {
    "vocab_size": 384,
    "hidden_size": 48,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 512,
}
SLIDING = {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}
FAMILIES = {
    "llama": {"num_hidden_layers": 3},
    "qwen2": {"use_sliding_window": True, **SLIDING},
    "qwen3": {"tie_word_embeddings": True},
    "gemma": {},
    "gemma2": {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0, **SLIDING},
    "gemma3_text": SLIDING,
    "qwen3_5_text": {
        "layer_types": ["linear_attention", "full_attention"],
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "linear_key_head_dim": 8,
        "linear_value_head_dim": 12,
    },
}


def save_model(folder, family="llama", dtype="float32", shard_size="1GB", **changes):
    import torch
    import transformers

    config = transformers.AutoConfig.for_model(family, **{**SIZES, **FAMILIES[family], **changes})
    model = transformers.AutoModelForCausalLM.from_config(config)
    random = np.random.default_rng(7)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            noise = torch.from_numpy(random.standard_normal(weight.shape).astype(np.float32))
            if weight.ndim == 1:
                weight.copy_(noise if name.endswith(("A_log", "dt_bias")) else weight + 0.1 * noise)
            else:
                weight.copy_(noise * weight.shape[-1] ** -0.5)
    model.to(getattr(torch, dtype)).save_pretrained(folder, max_shard_size=shard_size)
    return save_tokenizer(folder)


def save_large_model(folder, family, **sizes):
    """In bfloat16, a tensor at a time. Each matrix is another stretch of one random sequence."""
    import torch
    import transformers
    from safetensors.torch import save_file

    config = transformers.AutoConfig.for_model(family, **sizes)
    config.save_pretrained(folder)
    with torch.device("meta"):
        weights = dict(transformers.AutoModelForCausalLM.from_config(config).named_parameters())
    random = np.random.default_rng(7)
    pool = torch.from_numpy(random.standard_normal(1 << 26, np.float32))
    gain, files = 0.0 if family.startswith(("gemma", "qwen3_5")) else 1.0, {}
    for name, weight in weights.items():
        values = torch.empty(weight.numel(), dtype=torch.bfloat16)
        for part in values.split(1 << 24):
            noise = pool[random.integers(len(pool) - len(part)) :][: len(part)]
            if weight.ndim > 1:
                sharp = 4 if name.startswith("lm_head") else 1  # as a trained model's answers are
                part.copy_(noise * sharp * weight.shape[-1] ** -0.5)
            else:
                part.copy_(0.1 * noise + (1.0 if "linear_attn.norm" in name else gain))
        files[name] = f"{len(files)}.safetensors"
        save_file({name: values.view(weight.shape)}, Path(folder, files[name]), {"format": "pt"})
    index = {"metadata": {}, "weight_map": files}
    Path(folder, "model.safetensors.index.json").write_text(json.dumps(index))
    return save_tokenizer(folder)


def save_tokenizer(folder):
    import tokenizers
    import transformers

    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    vocabulary = {symbol: number for number, symbol in enumerate(alphabet)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    return folder
