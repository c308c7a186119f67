"""Turn a sound into inputs, with transformers."""

from transformers import AutoFeatureExtractor

from flows.bundle.examples.fit_sound import RATE, fitted

processor = AutoFeatureExtractor.from_pretrained(".")


def read_sound(sound):
    return dict(processor(fitted(sound), sampling_rate=RATE, return_tensors="np"))
