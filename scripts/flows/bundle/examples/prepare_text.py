"""What the model's library does to a text before its tokenizer sees it."""

import json
from pathlib import Path

HAS_A_PROMPT = False
STRIPS = False
LOWERS = False


def prepared(text):
    text = text.strip() if STRIPS else text
    text = text.lower() if LOWERS else text
    if HAS_A_PROMPT:
        return json.loads(Path("prompts.json").read_bytes())["default"] + text
    return text
