"""Turn a sound into inputs, for a model that takes its samples."""

import numpy as np

from flows.bundle.examples.fit_sound import fitted

NORMALIZES = False


def read_sound(sound):
    sound = fitted(sound)
    if NORMALIZES:
        sound = (sound - sound.mean()) / np.sqrt(sound.var() + 1e-7)
    sound = sound[None].astype(np.float32)
    return {"input_values": sound, "attention_mask": np.ones(sound.shape, np.int32)}
