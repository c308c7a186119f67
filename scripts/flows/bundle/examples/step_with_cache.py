"""One step of a decoder that carries its keys and values."""

import numpy as np

from flows.bundle.examples.encode import decoder, state

EMPTY_CACHE = (1, 8, 0, 64)

for name in [name for name in state if name.startswith("cross.")]:
    state[name.replace("cross", "past_key_values")] = np.zeros(EMPTY_CACHE, np.float32)


def next_logits(ids):
    outputs = decoder(dict(state, decoder_input_ids=np.array([ids[-1:]], np.int64)))
    state.update({name.replace("present", "past_key_values"): x for name, x in outputs.items()})
    return outputs["logits"][0, -1]
