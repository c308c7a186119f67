"""Run a float LiteRT graph on the calibration cases, and keep what each tensor held."""

from collections import defaultdict
from pathlib import Path

import numpy as np

from edgeproof.backends.litert.editing import TfliteEditor, numbered
from edgeproof.backends.litert.exposing import expose
from edgeproof.backends.options import RunOptions
from edgeproof.errors import StepError
from edgeproof.graphs import Graph
from edgeproof.running.runner import Runner
from edgeproof.storage.temporary import temporary_folder
from flows.toolchains.protocol import Calibration
from flows.toolchains.rounding.ranges import Seen

_CALIBRATED_CASES = 96


def calibrate(
    graph: Graph, calibration: Calibration, options: RunOptions, work: Path, log: Path
) -> dict[int, Seen]:
    """By the tensors' numbers in the graph's own subgraph."""
    editor, random = TfliteEditor(graph), np.random.default_rng(0)
    numbers = {numbered(n): n for n in range(len(editor.subgraph.tensors))}
    numbers |= _input_numbers(editor)
    seen = defaultdict(list)
    with (
        temporary_folder(work) as folder,
        Runner(expose(graph, folder).graph, options, log) as runner,
    ):
        for feed in calibration.feeds(_CALIBRATED_CASES):
            for name, values in (feed | runner.run(feed).outputs).items():
                if values.dtype.kind == "f" and values.size:
                    _refuse_infinite_values(graph, values)
                    seen[numbers[name]].append(Seen.of(values, random))
    return {number: Seen.joined(seen.pop(number)) for number in list(seen)}


def _input_numbers(editor: TfliteEditor) -> dict[str, int]:
    if editor.signature:
        return {end.name.decode(): end.tensorIndex for end in editor.signature.inputs}
    return {editor.subgraph.tensors[n].name.decode(): n for n in editor.subgraph.inputs}


def _refuse_infinite_values(graph: Graph, values: np.ndarray) -> None:
    if not np.isfinite(values).all():
        raise StepError(
            f"{graph.path} computes infinite values, as a mask may hold, and no range of integers "
            "covers those. Mask with a finite value such as -100."
        )
