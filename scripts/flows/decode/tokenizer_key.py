"""A digest of what in a folder's tokenizer files decides the token ids."""

from pathlib import Path

from edgeproof.storage import strict_json
from edgeproof.storage.keys import content_key

_RULES = ("added_tokens", "model", "normalizer", "post_processor", "pre_tokenizer", "decoder")
_SETTINGS = (
    "add_bos_token",
    "add_eos_token",
    "add_prefix_space",
    "bos_token",
    "eos_token",
    "chat_template",
    "tokenizer_class",
)
_OTHER_FILES = [
    "tokenizer.model",
    "vocab.json",
    "merges.txt",
    "added_tokens.json",
    "special_tokens_map.json",
]


def tokenizer_key(folder: Path) -> str:
    def parts(name: str, keys: tuple[str, ...]) -> list[object]:
        stored = strict_json.read(folder / name) if (folder / name).is_file() else {}
        return [stored.get(key) for key in keys] if isinstance(stored, dict) else []

    # An engine reads these only where there is no tokenizer.json.
    others = [] if (folder / "tokenizer.json").is_file() else _OTHER_FILES
    template = folder / "chat_template.jinja"
    return content_key(
        others={name: folder / name for name in others if (folder / name).is_file()},
        rules=parts("tokenizer.json", _RULES),
        settings=parts("tokenizer_config.json", _SETTINGS),
        template=template.is_file() and template.read_text(encoding="utf-8", errors="replace"),
    )
