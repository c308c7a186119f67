"""Whisper-tiny on real speech: its word error rates, and its decoder beside one with no cache."""

import shutil
import time
from pathlib import Path

import numpy as np
import onnxruntime
import soundfile
import transformers
from measure import EARLIER_RELEASE, Result, cost, released_make

from flows.figures.table import as_text
from flows.figures.variants import Variant
from support.steps import make_command, read_report

MODEL = "openai/whisper-tiny"
SPEECH = Path("/usr/share/pocketsphinx/test/data")  # of Debian's pocketsphinx-testdata
CLIP = "librivox/sense_and_sensibility_01_austen_64kb-0870.wav"  # of 7 s


def encoded_and_decoder(folder, features):
    (encoder,), (decoder,) = (folder.glob(f"*_{part}_fp32.onnx") for part in ("encoder", "decoder"))
    (options := onnxruntime.SessionOptions()).intra_op_num_threads = 1
    encoder, decoder = (onnxruntime.InferenceSession(g, options) for g in (encoder, decoder))
    names = [output.name for output in encoder.get_outputs()]
    outputs = encoder.run(None, {"input_features": features})
    return dict(zip(names, outputs, strict=True)), decoder


def with_cache(encoded, decoder, ids):
    pasts = [given for given in decoder.get_inputs() if given.name.startswith("past")]
    cache = {p.name: np.zeros((1, p.shape[1], 0, p.shape[3]), "f4") for p in pasts}
    for token in ids:
        feed = {"decoder_input_ids": np.array([[token]]), **encoded, **cache}
        logits, *present = decoder.run(None, feed)
        cache = dict(zip(cache, present, strict=True))
    return logits[0, -1]


def with_none(encoded, decoder, ids):
    states = {"encoder_hidden_states": encoded["last_hidden_state"]}
    for end in range(1, len(ids) + 1):
        (logits,) = decoder.run(None, {"decoder_input_ids": np.array([ids[:end]]), **states})
    return logits[0, -1]


def run(folder):
    for part in ("librivox", "cards"):
        shutil.copytree(SPEECH / part, folder / "speech" / part)
    words = f"MODEL={MODEL}", "INPUTS=speech", "VARIANT=int8", "MAX_DROP=30"
    cost(make_command("qualify", *words), folder, expect=None)
    found = read_report(folder / "results/whisper-tiny/qualify.json")["variants"]
    print(*as_text(list(map(Variant.read, found))), "", sep="\n")
    assert found[0]["same_transcripts"] == found[0]["transcripts"]
    assert all(entry["bundle"] for entry in found)

    (earlier := folder / "earlier").mkdir()
    cost(
        released_make(folder, "qualify", f"MODEL={MODEL}", "VARIANT=fp32", release=EARLIER_RELEASE),
        earlier,
    )
    sound, rate = soundfile.read(SPEECH / CLIP)
    heard = transformers.AutoProcessor.from_pretrained(MODEL)(
        sound, sampling_rate=rate, return_tensors="pt"
    ).input_features
    model = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(MODEL)
    *ids, last = model.generate(heard, return_dict_in_generate=True).sequences[0].tolist()
    times = []
    for root, decode in ((folder, with_cache), (earlier, with_none)):
        given = encoded_and_decoder(root / "results/whisper-tiny/qualify_onnx", heard.numpy())
        started = time.perf_counter()
        assert decode(*given, ids).argmax() == last
        times.append(time.perf_counter() - started)
    yield Result(f"Whisper's decoder on 7 s, speed-up on {EARLIER_RELEASE}", *times, "s", ">=", 3)
