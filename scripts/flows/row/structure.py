"""A prefill graph without its weights, and the graph of a checkpoint made from it.

The converter is given placeholders that tell the weights apart. Where each one lands in its file
is where any checkpoint of that architecture is written.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from edgeproof import machine
from edgeproof.backends.litert import writing
from edgeproof.backends.litert.writing import Bulk, schema
from edgeproof.errors import StepError, require
from edgeproof.storage.files import atomic_file
from edgeproof.storage.keys import code_key, content_key
from flows.sources.families import Config
from flows.sources.weights import DecoderWeights

CONVERTERS = ("torch", "transformers", "litert-torch", "litert-converter")
_MARK = 16  # the values at each end by which a placeholder is known


@dataclass(frozen=True)
class Slot:
    """A buffer of the graph, and the weight that it holds."""

    buffer: int
    weight: str
    shape: Sequence[int]  # as stored in the checkpoint
    form: str


def stored_at(root: Path, config: Config, length: int) -> Path:
    versions = list(map(machine.package_version, CONVERTERS))
    key = content_key(config=config.structure(), length=length, by=[versions, machine.cpu()])
    return root / "cache" / "structures" / f"{code_key()[:8]}-{key[:32]}.tflite"


def _in_form(form: str, values: np.ndarray) -> np.ndarray:
    """What the graph holds of a weight. `delta_net.py` makes the last two forms."""
    if form == "plus one":  # a norm's gain, which the converter folds
        return 1 + values
    if form == "rate":  # NumPy's exp differs in the last bit
        return -require("torch", "litert-export").tensor(values).exp().numpy()
    return values[:, 0, int(form.removeprefix("tap "))] if form.startswith("tap ") else values


def _forms(name: str, shape: Sequence[int]) -> list[list[str]]:
    """For each buffer that a weight must give, the forms that it can have."""
    if len(shape) == 3:
        return [[f"tap {n}"] for n in range(shape[2])]
    if name.endswith("A_log"):
        return [["rate"]]
    return [["as stored", "plus one"] if len(shape) == 1 else ["as stored"]]


def placeholders(shapes: Mapping[str, tuple[int, ...]]) -> dict[str, np.ndarray]:
    """Overlapping views of one random buffer, so that together they cost what the largest does."""
    count = max(map(math.prod, shapes.values())) + _MARK * len(shapes)
    values = np.random.default_rng(0).random(count, np.float32)
    values -= 0.5
    return {
        name: values[_MARK * n :][: math.prod(shape)].reshape(shape)
        for n, (name, shape) in enumerate(shapes.items())
    }


def _mark(raw: np.ndarray) -> tuple[int, bytes, bytes]:
    return len(raw), raw[: 4 * _MARK].tobytes(), raw[-4 * _MARK :].tobytes()


def strip(converted: Path, given: Mapping[str, np.ndarray], target: Path) -> list[Slot]:
    """Write the converter's file without the placeholders, each of which must be in it once."""
    model, _ = writing.unpack(np.memmap(converted, np.uint8, mode="r"))
    by_mark, slots = defaultdict(list), []
    for index, buffer in enumerate(model.buffers):
        if buffer.data is not None:
            by_mark[_mark(buffer.data)].append(index)
    for name, values in given.items():
        for forms in _forms(name, values.shape):
            found = [
                Slot(index, name, values.shape, form)
                for form in forms
                for index in by_mark[_mark(_in_form(form, values).ravel().view(np.uint8))]
            ]
            if len(found) != 1:
                raise StepError(
                    f"the converter's graph holds {name} {len(found)} times, not once, so the "
                    "weights cannot be written into it. Install the versions in constraints.txt."
                )
            slots += found
    for slot in slots:
        model.buffers[slot.buffer] = schema().BufferT()
    with atomic_file(target) as stream:
        writing.write(model, {}, stream)
    return slots


def fill(
    structure: Path, slots: Sequence[Slot], weights: DecoderWeights, precision: str, target: Path
) -> None:
    weights.refuse_unless({slot.weight: tuple(slot.shape) for slot in slots})
    model, _ = writing.unpack(np.fromfile(structure, np.uint8))
    matrices = {slot.buffer for slot in slots if len(slot.shape) == 2}
    shrunk = {} if precision == "fp32" else _store_smaller(model, matrices, precision)

    def blocks(slot: Slot, packed: Any) -> Iterator[np.ndarray]:
        if slot.buffer not in matrices:
            return iter([_in_form(slot.form, weights.read(slot.weight))])
        if slot.buffer not in shrunk:
            return weights.blocks(slot.weight)
        if precision == "fp16":
            return map(_in_fp16, weights.blocks(slot.weight))
        scales = packed.Subgraphs(0).Tensors(shrunk[slot.buffer]).Quantization().ScaleAsNumpy()
        return _in_int8(weights.blocks(slot.weight), scales)

    def size(slot: Slot) -> int:
        width = {"fp16": 2, "int8": 1}[precision] if slot.buffer in shrunk else 4
        return width * math.prod(slot.shape[: 1 if len(slot.shape) == 3 else None])

    with atomic_file(target) as stream:
        bulk = {slot.buffer: Bulk(size(slot), partial(blocks, slot)) for slot in slots}
        writing.write(model, bulk, stream)


def _store_smaller(model: Any, matrices: set[int], precision: str) -> dict[int, int]:
    """Put a DEQUANTIZE before each matrix's product. Returns each buffer's tensor.

    Weights only: quantized activations cost 7 dB more, and mix the records of a packed run.
    """
    kinds, (graph,) = schema(), model.subgraphs
    code = kinds.BuiltinOperator.DEQUANTIZE
    model.operatorCodes.append(kinds.OperatorCodeT(deprecatedBuiltinCode=code, builtinCode=code))
    operators, shrunk, wide = [], {}, {}
    for operator in graph.operators:
        operator.inputs = list(operator.inputs)
        for place, index in enumerate(operator.inputs):
            if index < 0 or (tensor := graph.tensors[index]).buffer not in matrices:
                continue
            if index not in wide:
                shrunk[tensor.buffer], wide[index] = index, len(graph.tensors)
                graph.tensors.append(kinds.TensorT(tensor.shape, name=tensor.name + b"_dequant"))
                operators.append(
                    kinds.OperatorT(len(model.operatorCodes) - 1, [index], [wide[index]])
                )
                tensor.type = kinds.TensorType.FLOAT16
                if precision == "int8":
                    tensor.type, rows = kinds.TensorType.INT8, tensor.shape[0]
                    tensor.quantization = kinds.QuantizationParametersT(
                        scale=np.ones(rows, np.float32), zeroPoint=np.zeros(rows, np.int64)
                    )
            operator.inputs[place] = wide[index]
        operators.append(operator)
    graph.operators = operators
    return shrunk


def _in_fp16(block: np.ndarray) -> np.ndarray:
    with np.errstate(over="ignore"):  # the check then finds the outputs not finite
        return block.astype(np.float16)


def _in_int8(blocks: Iterator[np.ndarray], scales: np.ndarray) -> Iterator[np.ndarray]:
    """Symmetric, with a scale for each row, as ai-edge-quantizer does it."""
    at = 0
    for block in blocks:
        steps = np.maximum(np.abs(block).max(1), np.float32(1e-9)) / np.float32(127)
        scales[at : (at := at + len(block))] = steps
        with np.errstate(invalid="ignore"):
            levels = np.rint(block / steps[:, None]).clip(-127, 127).astype(np.int8)
        yield levels
