"""Turn a text or a pair into inputs, with the tokenizers package alone."""

import numpy as np
from tokenizers import Tokenizer

from flows.bundle.examples.prepare_text import prepared

LONGEST = 128
PADDING = None
ROWS = 1

tokenizer = Tokenizer.from_file("tokenizer.json")
tokenizer.enable_truncation(LONGEST)
tokenizer.no_padding()
if PADDING:
    tokenizer.enable_padding(**PADDING)


def read_text(text, second=None):
    tokens = tokenizer.encode(prepared(text), second)
    ids = {
        "input_ids": tokens.ids,
        "attention_mask": tokens.attention_mask,
        "token_type_ids": tokens.type_ids,
    }
    return {name: np.array([values] * ROWS, np.int64) for name, values in ids.items()}
