"""Say what a prefill check will take, from the config alone, and refuse one that cannot be done.

Memory is the heap of all processes together: mapped files are left out, as the system can drop
them. The constants were fitted to the runs in docs/row-check.md.
"""

import os
import shutil
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from edgeproof import machine
from edgeproof.errors import StepError, missing_extra, require
from edgeproof.graphs.graph import LARGE_BYTES
from edgeproof.steps.gates import Check
from edgeproof.steps.step import Step
from edgeproof.storage.files import temporary_sibling
from flows.inputs.texts import Text, read_texts
from flows.row.recording import SAMPLES
from flows.row.rope import rope_parameters
from flows.row.sizes import HEAD_BLOCK_BYTES, RESIDENT_BYTES, Sizes, longest_recorded
from flows.row.structure import CONVERTERS, stored_at
from flows.sources import checkpoints
from flows.sources.families import Config

_MIB, _GIB = 1 << 20, 1 << 30
_WIDTHS = {"fp32": 4, "fp16": 2, "int8": 1}


@dataclass(frozen=True)
class Needs:
    """In bytes."""

    sizes: Sizes
    length: int
    precision: str

    @property
    def weights(self) -> int:
        return 4 * self.sizes.weights

    @property
    def graph(self) -> int:
        return _WIDTHS[self.precision] * self.sizes.weights

    @property
    def table(self) -> int:
        return 4 * self.sizes.vocabulary * self.sizes.width

    @property
    def is_large(self) -> bool:
        return self.weights > LARGE_BYTES

    @property
    def is_resident(self) -> bool:
        return self.weights + self.table <= RESIDENT_BYTES

    @property
    def _activations(self) -> int:
        return 4 * self.length * (2 * self.sizes.heads * self.length + 3 * self.sizes.inner)

    @property
    def _matrix(self) -> int:
        return 4 * max(map(max, self.sizes.layers))

    @property
    def export_memory(self) -> int:
        layer = 4 * max(map(sum, self.sizes.layers))
        held = self.weights + self.table if self.is_resident else max(layer, HEAD_BLOCK_BYTES)
        recording = 480 * _MIB + held + 2 * self._activations
        return max(recording, 600 * _MIB + self._matrix + 4 * _MIB * len(self.sizes.layers))

    @property
    def check_memory(self) -> int:
        """XNNPACK widens int8 weights on the heap, and then packs them, there or into its file."""
        widened = self.weights if self.precision == "int8" else 0
        packed = self._matrix if self.is_large else self.weights
        return 150 * _MIB + widened + packed + self._activations

    @property
    def export_disk(self) -> int:
        """The converter writes its placeholders in fp32, and they go before the graph comes."""
        return self.weights

    @property
    def check_disk(self) -> int:
        copy = 0 if self.is_large and self.precision == "fp32" else self.graph
        return self.graph + copy + (self.weights if self.is_large else 0)


def refuse_unless_exportable(step: Step, model: str) -> tuple[checkpoints.Source, Config]:
    """Before any download, recording or conversion."""
    source = checkpoints.resolve(model, step.root, weights=False)
    step.input(source.folder / "config.json", "Give a transformers model.")
    source.refuse_own_code()
    config = source.config
    config.refuse_unsupported()
    rope_parameters(config)
    if missing := [name for name in CONVERTERS if not machine.package_version(name)]:
        raise missing_extra(missing[0], "litert-export")
    Sizes.of(config)
    return source, config


def refuse_without_room(
    step: Step, config: Config, length: int, precision: str, graph: Path
) -> None:
    needs = Needs(Sizes.of(config), length, precision)
    _refuse_over(step, config, needs, needs.export_memory, needs.export_disk, graph)


def _refuse_over(
    step: Step, config: Config, needs: Needs, memory: int, disk: int, graph: Path
) -> None:
    total = _total_memory()
    free = shutil.disk_usage(next(p for p in graph.resolve().parents if p.exists())).free
    if memory > total or disk > free:
        way_out = "Use a larger machine" if memory > total else "Free some, as with `make trim`"
        if memory > total and needs.precision == "int8":
            way_out += "; fp32 and fp16 need less memory"
        raise StepError(
            f"the model in {config.path.parent} ({needs.weights / _GIB:.1f} GiB of fp32 weights) "
            f"needs about {memory / _GIB:.1f} GiB of memory and {disk / _GIB:.1f} GiB of disk at "
            f"L={needs.length} in {needs.precision}, and this machine has {total / _GIB:.1f} and "
            f"{free / _GIB:.1f} GiB. {way_out}."
        )
    step.checks.append(Check("memory_needed_gib", memory / _GIB, "<=", total / _GIB))


def _total_memory() -> int:
    return require("psutil", "litert-export").virtual_memory().total


def preflight(
    step: Step,
    model: str,
    length: int,
    precision: str,
    graph: Path,
    texts: list[Text] | None,
    with_check: bool,
) -> None:
    source, config = refuse_unless_exportable(step, model)
    needs = Needs(Sizes.of(config), length, precision)
    memory = max(needs.export_memory, needs.check_memory if with_check else 0)
    disk = max(needs.export_disk, needs.check_disk if with_check else 0)
    # A rerun may have nothing to write. If it has, each step looks at the disk again.
    is_first = not graph.exists()
    _refuse_over(step, config, needs, memory, disk * is_first, graph)
    seconds = 0.0
    if is_first:
        tokens = _token_counts(source, texts, length)
        disk += 3 * 4 * needs.sizes.width * sum(tokens)
        converts = not stored_at(step.root, config, length).exists()
        speeds = _Speeds.measured(graph if needs.is_large else None)
        seconds = _export_seconds(needs, tokens, speeds, converts)
        seconds += _check_seconds(needs, tokens, speeds) if with_check else 0
    step.fields.update(memory_bytes=memory, disk_bytes=disk, seconds=seconds)
    lasting = f"{seconds:.0f} s" if seconds < 200 else f"{seconds / 60:.0f} min"
    step.message_on_pass = (
        f"about {memory / _GIB:.2f} GiB of memory and {disk / _GIB:.2f} GiB of disk"
        + (f", for roughly {lasting}" if is_first else "")
    )


def _token_counts(source: checkpoints.Source, given: list[Text] | None, length: int) -> list[int]:
    texts = [text.text for text in given or read_texts(SAMPLES)]
    counts = [len(text) // 4 + 1 for text in texts]
    try:
        load = require("tokenizers", "torch").Tokenizer.from_file
        counts = list(map(len, load(str(source.folder / "tokenizer.json")).encode_batch(texts)))
    except Exception:  # tokenizers raises plain Exception; recording will explain it
        pass
    counts += [] if given else [1, length - 1, length, length + 1]
    return [count for count in counts if count <= longest_recorded(length)]


@dataclass(frozen=True)
class _Speeds:
    """Seconds for one multiplication and addition, for a fixed piece of Python, and for a byte."""

    product: float
    python: float
    disk: float

    @classmethod
    def measured(cls, beside: Path | None) -> "_Speeds":
        def best(work: Callable[[], object], tries: int) -> float:
            times = []
            for _ in range(tries):
                started = time.perf_counter()
                work()
                times.append(time.perf_counter() - started)
            return min(times)

        def write(path: Path) -> None:
            with temporary_sibling(path) as partial, partial.open("wb") as stream:
                stream.writelines([square.data] * 32)
                os.fsync(stream.fileno())

        square = np.ones((1024, 1024), np.float32)
        product = best(lambda: square @ square, 5) / 1024**3
        python = best(lambda: {str(n): n for n in range(50_000)}, 5)
        return cls(
            product, python, best(lambda: write(beside), 2) / (128 * _MIB) if beside else 1e-9
        )


def _products(needs: Needs, tokens: int, score_cost: int) -> float:
    sizes = needs.sizes
    attending = len(sizes.layers) - sizes.recurrent_layers
    scores = sizes.heads * (2 * sizes.head_width + score_cost) * tokens * attending
    return tokens * (sizes.weights + scores)


def _export_seconds(needs: Needs, tokens: list[int], speeds: _Speeds, converts: bool) -> float:
    sizes = needs.sizes
    # Perturbed records, the float64 runs and the wrapper's, on records of the usual size.
    extra = [min(int(np.median(tokens)), 128)] * (20 if needs.is_resident else 30)
    # For each record PyTorch packs each matrix, which costs what 65 tokens do.
    products = sum(_products(needs, n, 600) + 65 * sizes.weights for n in [*tokens, *extra])
    chunks = sizes.recurrent_layers * (1 + needs.length / 512)
    python = 500 + converts * (1300 + 40 * (len(sizes.layers) + chunks))
    passes = 1 if needs.is_resident else 5
    read = 0.7e-9 * passes * (needs.weights + needs.table)
    written = speeds.disk * (converts * needs.weights + needs.graph) + 2e-9 * needs.weights
    return 1.3 * products * speeds.product + python * speeds.python + read + written


def _check_seconds(needs: Needs, tokens: list[int], speeds: _Speeds) -> float:
    fitting = [count for count in tokens if count <= needs.length]
    # Beside the records: the perturbed ones, the single ones, the probe, the control and the noise.
    runs = sum(fitting) / needs.length + 7
    if needs.sizes.recurrent_layers:  # nothing is packed
        runs = len(fitting) + 9
    loads = 1 if needs.is_large and needs.precision == "fp32" else 2
    paging = needs.weights * speeds.disk if needs.weights > 0.9 * _total_memory() else 0
    computing = runs * max(_products(needs, needs.length, 0) * speeds.product, paging)
    loading = loads * needs.weights * (2.5e-9 + speeds.disk * needs.is_large) + 2 * paging
    return 100 * speeds.python + computing + loading
