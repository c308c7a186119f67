"""The bundle's own sound."""

import soundfile

from flows.bundle.examples.read_sound_as_wave import read_sound

sound = soundfile.read("sample.wav", dtype="float32")[0]
feed = read_sound(sound)
