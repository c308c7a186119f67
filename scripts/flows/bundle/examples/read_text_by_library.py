"""Turn a text or a pair into inputs, with transformers."""

import numpy as np
from transformers import AutoTokenizer

from flows.bundle.examples.prepare_text import prepared

LONGEST = 128
PADDING = False
ROWS = 1

tokenizer = AutoTokenizer.from_pretrained(".")


def read_text(text, second=None):
    settings = {"truncation": True, "max_length": LONGEST, "padding": PADDING}
    tokens = tokenizer(prepared(text), second, return_attention_mask=True, **settings)
    return {name: np.array([values] * ROWS, np.int64) for name, values in tokens.items()}
