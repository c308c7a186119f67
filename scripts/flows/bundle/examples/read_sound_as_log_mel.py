"""Turn a sound into Whisper's log-mel spectrogram."""

import numpy as np

from flows.bundle.examples.fit_sound import fitted

FRAME = 400
HOP = 160


def read_sound(sound):
    padded = np.pad(fitted(sound), FRAME // 2, "reflect")
    frames = np.lib.stride_tricks.sliding_window_view(padded, FRAME)[::HOP][:-1]
    power = np.abs(np.fft.rfft(frames * np.hanning(FRAME + 1)[:-1])) ** 2
    levels = np.log10(np.maximum(power @ np.load("mel_filters.npy"), 1e-10)).T
    levels = (np.maximum(levels, levels.max() - 8) + 4) / 4
    return {"input_features": levels[None].astype(np.float32)}
