"""Whether a model's graphs give the transcripts, or translations, that PyTorch gives."""

from itertools import groupby
from pathlib import Path

import numpy as np

from edgeproof.graphs import read_graph
from edgeproof.running.feeds import feed_for
from edgeproof.running.references import open_reference
from edgeproof.running.runner import Runner
from edgeproof.runtimes.options import RunOptions
from edgeproof.steps.step import Step
from edgeproof.storage import strict_json
from flows.qualify.folder import Folder

_TIE = 1e-4  # of two logits


def of_generation(step: Step, folder: Folder, paths: list[Path], options: RunOptions) -> list[bool]:
    """The decoder runs on the encoder graph's own output. If at each step it picks the token that
    `generate` picked, then its greedy output is the same."""
    encoder, decoder = map(read_graph, paths)
    sources, targets = (
        open_reference(step, folder.reference(part), graph)
        for part, graph in (("encoder", encoder), ("decoder", decoder))
    )
    step.input(folder.transcripts)
    same = []
    with (
        Runner(encoder, options, step.log("encoder.runtime.log")) as encode,
        Runner(decoder, options, step.log("decoder.runtime.log")) as decode,
    ):
        for case, rows in groupby(strict_json.read(folder.transcripts), lambda row: row["case"]):
            states = encode.run(feed_for(encoder, sources, case)).outputs["last_hidden_state"]
            feed = feed_for(decoder, targets, case) | {"encoder_hidden_states": states}
            logits = decode.run(feed).outputs["logits"]
            same += [_is_greedy(logits[row["row"]], row["ids"], row["ruled_out"]) for row in rows]
    return same


def _is_greedy(logits: np.ndarray, ids: list[int], ruled_out: list[list[int] | None]) -> bool:
    for place, out in enumerate(ruled_out, len(ids) - len(ruled_out)):
        if out is not None:  # else the token was forced
            allowed = np.delete(logits[place - 1], out)
            if not logits[place - 1, ids[place]] >= allowed.max() - _TIE:
                return False
    return True
