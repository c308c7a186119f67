"""Run our wrapper in PyTorch against the reference. That tells our faults from the converter's."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from edgeproof.compare import metrics
from edgeproof.compare.limits import PREFILL
from edgeproof.console import chatter_to
from edgeproof.steps.gates import Check, worst_of
from edgeproof.steps.step import Step
from edgeproof.storage.arrays import read_npy
from edgeproof.storage.files import atomic_file, atomic_folder, relative
from edgeproof.storage.keys import content_key
from flows.row.converting import as_tensors
from flows.row.model_io import ModelIO
from flows.row.records import Record, Records
from flows.sources.checkpoints import Source

_RECORDS = 2
_PADDING = 8  # tokens after each, which the masks must hide
_QUICK_LENGTHS = range(8, 129)
_TIMES_ITS_ROUNDING = 20  # the wrapper sums in another order, so it rounds anew


def check_wrapper(
    step: Step, source: Source, io: ModelIO, recorded: Records, length: int, made_from: Any
) -> None:
    """`made_from` is the key of all that the wrapper depends on."""
    quick_first = sorted(recorded.fitting, key=lambda record: len(record.ids) not in _QUICK_LENGTHS)
    chosen = quick_first[:_RECORDS]

    def run() -> tuple[list[Path], None]:
        with chatter_to(step.log()), atomic_folder(recorded.folder.torch_check) as folder:
            _write_hidden_states(source, io, chosen, length, folder)
        return [record.torch_check_path for record in chosen], None

    rows = [(relative(record.torch_check_path, step.root), record.ids) for record in chosen]
    step.cached(content_key(made_from=made_from, rows=rows), run)
    step.checks += worst_of(map(_agreement, chosen))


def _write_hidden_states(
    source: Source, io: ModelIO, chosen: Sequence[Record], length: int, folder: Path
) -> None:
    from flows.row.layerwise import Layerwise
    from flows.row.wrapper import PrefillModule, rewritten_layers

    decoder, two_ropes = Layerwise(source), len(io.ropes) > 1
    for record in chosen:
        padded = min(len(record.ids) + _PADDING, length)
        layers, norm = rewritten_layers(decoder), decoder.filled("norm")
        module = PrefillModule(decoder.module, layers, norm, padded, two_ropes)
        hidden = module(**as_tensors(io.feed(module.shape, [record.ids])))["hidden"]
        with atomic_file(folder / record.torch_check_path.name) as stream:
            np.save(stream, hidden[0, : len(record.ids)].numpy())


def _agreement(record: Record) -> Check:
    expected, got = record.hidden(), read_npy(record.torch_check_path)
    worst_db = metrics.row_snr_db(expected, got).min() if expected.shape == got.shape else None
    least_db = PREFILL["fp32"].min_row_snr_db
    if rounding := record.rounding():
        quietest_token = np.square(expected).mean(1).min()
        allowed_error = np.square(_TIMES_ITS_ROUNDING * rounding.worst_row)
        least_db = min(least_db, float(metrics.decibels(quietest_token, allowed_error)))
    return Check("wrapper_worst_token_snr_db", worst_db, ">=", least_db, f"record {record.id}")
