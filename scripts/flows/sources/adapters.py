"""Merge a LoRA adapter into its base, with peft."""

from collections import Counter
from pathlib import Path
from typing import Any

from edgeproof.errors import StepError, first_line, require
from edgeproof.storage import strict_json
from edgeproof.storage.files import existing_file
from edgeproof.storage.keys import content_key
from edgeproof.storage.safetensors import read_header
from flows.sources.families import Config
from flows.sources.weights import ADAPTER_WEIGHTS

CONFIG = "adapter_config.json"
# By peft's `task_type`, for a base that was not saved with the adapter's head.
_CLASSES = {
    "SEQ_CLS": "AutoModelForSequenceClassification",
    "TOKEN_CLS": "AutoModelForTokenClassification",
    "QUESTION_ANS": "AutoModelForQuestionAnswering",
    "CAUSAL_LM": "AutoModelForCausalLM",
    "SEQ_2_SEQ_LM": "AutoModelForSeq2SeqLM",
    "FEATURE_EXTRACTION": "AutoModel",
}
_RUN_IT_YOURSELF = "Load it with peft in a function of yours, and give MODEL=<file>.py:<function>."
_HEADS = ("classifier.weight", "classifier.out_proj.weight", "score.weight")


def base_of(adapter: Path) -> str:
    settings = strict_json.read(path := adapter / CONFIG)
    base = strict_json.field(settings, "base_model_name_or_path", str, path)
    return f"{base}@{settings['revision']}" if settings.get("revision") else base


def merge(base: Path, adapter: Path, target: Path) -> None:
    torch, transformers = require("torch", "torch"), require("transformers", "torch")
    peft, settings = require("peft", "torch"), strict_json.read(adapter / CONFIG)
    remedy = "Pickled adapters are never loaded: save it with safe_serialization."
    stored = read_header(existing_file(adapter / ADAPTER_WEIGHTS, remedy))
    if settings.get("layer_replication"):
        raise StepError(
            f"{adapter} repeats layers of its base (layer_replication), which share their weights "
            f"and cannot be merged. {_RUN_IT_YOURSELF}"
        )
    trained_as = (settings.get("auto_mapping") or {}).get("base_model_class")
    named = trained_as or _CLASSES.get(settings.get("task_type")) or Config.read(base).architecture
    labels = next((t.shape[0] for name, t in stored.items() if name.endswith(_HEADS)), None)
    try:
        config = transformers.AutoConfig.from_pretrained(
            adapter if (adapter / "config.json").is_file() else base, trust_remote_code=False
        )
        if labels and labels != config.num_labels:
            config.num_labels = labels
        # Through a folder with no adapter, which transformers would apply by itself.
        for file in base.glob("model*.safetensors*"):
            (target / file.name).symlink_to(file.resolve())
        model, loading = getattr(transformers, named).from_pretrained(
            target,
            config=config,
            dtype=torch.float32,
            use_safetensors=True,
            output_loading_info=True,
            ignore_mismatched_sizes=True,
        )
        for link in target.glob("model*.safetensors*"):
            link.unlink()
        adapted = peft.PeftModel.from_pretrained(model, adapter)
        places = set(peft.get_peft_model_state_dict(adapted))
        tied_before = _tied_digests(model)
        merged = adapted.merge_and_unload()
        tied_after = _tied_digests(merged)
        merged.save_pretrained(target)
    except Exception as error:  # peft's and transformers' errors share no base class
        raise StepError(
            f"peft cannot merge the {settings.get('peft_type')} adapter {adapter} into {base} "
            f"({first_line(error)}). Merge it yourself, and give that folder."
        ) from error
    # peft passes over both in silence.
    if stray := sorted(places.symmetric_difference(stored)):
        raise StepError(f"{adapter} does not fit {base}, as {stray[0]} shows. Give its own base.")
    unset = {*loading["missing_keys"], *(entry[0] for entry in loading["mismatched_keys"])}
    if random := sorted(key for key in unset if f"base_model.model.{key}" not in stored):
        raise StepError(
            f"neither {adapter} nor {base} has {random[0]}, which would be random. "
            "Train it with that module among modules_to_save."
        )
    if tied_before - tied_after:
        raise StepError(
            f"{adapter} adapts a weight that is tied to another, as an embedding table is to the "
            f"output head, and a merge would change both. {_RUN_IT_YOURSELF}"
        )


def _tied_digests(model: Any) -> set[str]:
    """Of the weights that several modules share."""
    uses = Counter(weight for _, weight in model.named_parameters(remove_duplicate=False))
    tied = (weight.detach().numpy() for weight, count in uses.items() if count > 1)
    return {content_key(values=values) for values in tied}
