"""The one loader of a transformers model, and of its tokenizer. Neither runs a model's own code."""

from typing import Any

from edgeproof.errors import StepError, first_line, require
from flows.sources.checkpoints import Source

SAFELY = {"local_files_only": True, "trust_remote_code": False}


def load_model(source: Source, auto_class: str, optional: str | None = None) -> Any:
    """In float32, and with no weight left random but those of the submodule `optional`.

    Attention is eager, because the fused kinds leave out Gemma 2's soft cap.
    """
    source.refuse_own_code()
    torch, transformers = require("torch", "torch"), require("transformers", "torch")
    try:
        model, loading = getattr(transformers, auto_class).from_pretrained(
            source.folder,
            dtype=torch.float32,
            attn_implementation="eager",
            use_safetensors=True,
            output_loading_info=True,
            **SAFELY,
        )
    except Exception as error:  # transformers and safetensors share no base class
        raise StepError(
            f"{source.name} does not load as {auto_class} ({first_line(error)}). Check the kind "
            "of model, and that its files are whole."
        ) from error
    # Only training reads that vector, and speech checkpoints often leave it out.
    absent = [key for key in loading["missing_keys"] if not key.endswith("masked_spec_embed")]
    if missing := sorted(key for key in absent if optional not in key.split(".")):
        raise StepError(
            f"{source.name} lacks {len(missing)} weights of {type(model).__name__}, such as "
            f"{missing[0]}, which would be random. Give a checkpoint trained for this task."
        )
    model.is_whole = not absent
    return model.eval().requires_grad_(False)


def load_structure(source: Source) -> Any:
    """A language model's decoder as `load_model` builds it, with no memory behind its weights."""
    source.refuse_own_code()
    torch, transformers = require("torch", "torch"), require("transformers", "torch")
    try:
        config = transformers.AutoConfig.from_pretrained(source.folder, **SAFELY).get_text_config()
        with torch.device("meta"):
            decoder = transformers.AutoModel.from_config(
                config, dtype=torch.float32, attn_implementation="eager", trust_remote_code=False
            )
    except Exception as error:  # a config's validators share no base class
        raise StepError(
            f"transformers cannot build {source.name} from its config.json ({first_line(error)}). "
            "Fix that file."
        ) from error
    # These hold values that follow from the config, and that no checkpoint has.
    decoder.rotary_emb = type(decoder.rotary_emb)(decoder.config)
    if scale := getattr(decoder.embed_tokens, "scalar_embed_scale", None):
        decoder.embed_tokens.embed_scale = torch.tensor(scale)
    return decoder.eval().requires_grad_(False)


def load_tokenizer(source: Source) -> Any:
    loader = require("transformers", "torch").AutoTokenizer
    source.refuse_own_code("tokenizer_config.json")
    try:
        tokenizer = loader.from_pretrained(source.folder, **SAFELY)
        # Without its files, transformers builds a tokenizer to which every word is unknown.
        if len(tokenizer) <= len(tokenizer.all_special_ids):
            raise ValueError("it has no vocabulary")
    except Exception as error:  # tokenizers raises plain Exception
        raise StepError(
            f"{source.name} has no tokenizer ({first_line(error)}). Put the tokenizer's files "
            "into its folder, with save_pretrained()."
        ) from error
    return tokenizer
