"""Turn token ids into text, with transformers."""

from transformers import AutoTokenizer


def decode(ids):
    return AutoTokenizer.from_pretrained(".").decode(ids, skip_special_tokens=True)
