"""Tiny seeded transformers models, saved in the folder `tiny`."""

import json
from pathlib import Path

from flows.inputs.texts import read_texts
from flows.models import feeds

WORDS = sorted({w for text in read_texts(feeds.SENTENCES) for w in text.text.lower().split()})[::2]
SIZES = {
    "hidden_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "intermediate_size": 64,
}


def save(architecture, **changes):
    import torch
    import transformers as t

    torch.manual_seed(0)
    known = [*WORDS, *(["red", "green", "blue"] if architecture == "CLIPModel" else [])]
    vocabulary = {
        w: n
        for n, w in enumerate(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *dict.fromkeys(known)])
    }
    words, model = {"vocab_size": len(vocabulary)}, getattr(t, architecture)
    convolutions = {"conv_dim": [16, 16], "conv_stride": [20, 16], "conv_kernel": [20, 16]}
    pictures = {**SIZES, "image_size": 32, "patch_size": 8}
    neck = {"neck_hidden_sizes": [8, 8], "reassemble_factors": [2, 1], "fusion_hidden_size": 8}
    stack = {"layers": 1, "attention_heads": 2, "ffn_dim": 32}
    both_stacks = {
        f"{side}_{key}": n for side in ("encoder", "decoder") for key, n in stack.items()
    }
    both_stacks |= {"d_model": 32, "init_std": 0.5, "pad_token_id": 0, "eos_token_id": 3}
    both_stacks |= {"bos_token_id": 2, "decoder_start_token_id": 2, "begin_suppress_tokens": [3]}
    settings, processor = {
        "Ber": ({**SIZES, **words, "max_position_embeddings": 96, "initializer_range": 0.1}, None),
        "T5F": (
            {
                **words,
                "d_model": 32,
                "d_kv": 8,
                "d_ff": 32,
                "num_layers": 1,
                "decoder_start_token_id": 0,
            },
            None,
        ),
        "ViT": (pictures, lambda: t.ViTImageProcessor(size=32)),
        "CLI": (
            {"text_config": {**SIZES, **words, "eos_token_id": 3}, "vision_config": pictures},
            lambda: t.CLIPImageProcessor(size=32, crop_size=32),
        ),
        "DPT": (
            {**pictures, "num_hidden_layers": 2, "backbone_out_indices": [0, 1], **neck},
            lambda: t.DPTImageProcessor(size=32),
        ),
        "Whi": (
            {**words, **both_stacks, "max_source_positions": 150, "max_target_positions": 24},
            lambda: t.WhisperFeatureExtractor(chunk_length=3),
        ),
        "Wav": (
            {**SIZES, **convolutions, "num_conv_pos_embeddings": 8},
            t.Wav2Vec2FeatureExtractor,
        ),
    }[architecture[:3]]
    model(model.config_class(**settings | changes)).save_pretrained("tiny")
    if processor:
        processor().save_pretrained("tiny")
    if architecture[:3] in ("Ber", "T5F", "CLI", "Whi"):
        t.BertTokenizer(vocab=vocabulary).save_pretrained("tiny")


def save_embedder(mode="mean_tokens"):
    save("BertModel")
    kinds = {"": "Transformer", "1_Pooling": "Pooling", "2_Normalize": "Normalize"}
    modules = [
        {"name": kind, "path": path, "type": f"sentence_transformers.models.{kind}"}
        for path, kind in kinds.items()
    ]
    Path("tiny/modules.json").write_text(json.dumps(modules))
    Path("tiny/1_Pooling").mkdir()
    pooling = {"word_embedding_dimension": 64, "pooling_mode_mean_tokens": False}
    Path("tiny/1_Pooling/config.json").write_text(
        json.dumps(pooling | {f"pooling_mode_{mode}": True})
    )
