"""Tiny seeded language models of each supported family, saved as a user's folder would be."""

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
    import tokenizers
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

    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    vocabulary = {symbol: number for number, symbol in enumerate(alphabet)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    return folder
