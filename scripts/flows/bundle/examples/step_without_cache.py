"""One step of a decoder that reads all its tokens anew, at a fixed length."""

import numpy as np

from flows.bundle.examples.encode import decoder, state

WIDTH = 128

state["encoder_hidden_states"] = state["last_hidden_state"]
state["attention_mask"] = state.get("encoder_attention_mask")


def next_logits(ids):
    padded = np.array([(ids + ids[-1:] * WIDTH)[:WIDTH]], np.int64)
    return decoder(dict(state, decoder_input_ids=padded))["logits"][0, len(ids) - 1].copy()
