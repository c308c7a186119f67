"""The rate and the length that the model takes."""

import numpy as np

RATE = 16000
SAMPLES = None


def fitted(sound):
    """`sound` has one channel, at RATE samples a second."""
    return np.pad(sound, (0, SAMPLES))[:SAMPLES] if SAMPLES else sound
