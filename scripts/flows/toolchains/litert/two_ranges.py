"""Give the narrow channels before a depthwise convolution a range of their own.

LiteRT has one range for all channels of a tensor. A depthwise layer treats each channel alone, and
often amplifies those that span only a step or two. Rescaling them, as equalization does, is exact
only through a plain ReLU. So the operators from the convolution before it up to the depthwise one
are run a second time, in a range that suits the narrow channels, and a mask of ones and zeros takes
each channel from the right run. In floats both runs are alike, and the weights stay the model's.
"""

import copy
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from edgeproof.backends.litert.editing import TfliteEditor
from flows.toolchains.rounding.ranges import Seen

_BY_CHANNEL = {
    "ADD", "ELU", "GELU", "HARD_SWISH", "LEAKY_RELU", "LOGISTIC", "MUL", "PAD", "PRELU", "RELU",
    "RELU6", "TANH",
}  # fmt: skip
# A layer is run twice if its input's rounding leaves less than this, and a second range gains that.
_NOISY_DB, _LEAST_GAIN_DB = 22.0, 6.0
_USUAL_PERCENTILE = 90  # of the cases' extremes


@dataclass(frozen=True)
class _Split:
    operators: list[Any]  # in their order, from the convolution to the depthwise one
    narrow: np.ndarray  # whether each channel is


def add_second_ranges(editor: TfliteEditor, seen: Mapping[int, Seen]) -> dict[int, Seen]:
    """Returns what each added tensor must hold. It is empty if no layer would gain."""
    added: dict[int, Seen] = {}
    for split in list(_splits(editor, seen)):
        added |= _run_twice(editor, split, seen)
    return added


def _splits(editor: TfliteEditor, seen: Mapping[int, Seen]) -> Iterator[_Split]:
    for operator in editor.subgraph.operators:
        if editor.name_of(operator) != "DEPTHWISE_CONV_2D":
            continue
        before = _since_a_convolution(editor, operator.inputs[0], seen)
        if before and (narrow := _narrow_channels(editor, operator, seen)).any():
            yield _Split([*before, operator], narrow)


def _since_a_convolution(editor: TfliteEditor, tensor: int, seen: Mapping[int, Seen]) -> list[Any]:
    """The operators that make it of one convolution's channels, each alone. Otherwise none."""
    found, wanted = [], {tensor}
    for operator in reversed(editor.subgraph.operators):
        if wanted.isdisjoint(operator.outputs):
            continue
        found.append(operator)
        wanted.difference_update(operator.outputs)
        if editor.name_of(operator) == "CONV_2D":
            return [] if wanted else found[::-1]
        if editor.name_of(operator) not in _BY_CHANNEL:
            break
        wanted.update(number for number in operator.inputs if number in seen)
    return []


def _narrow_channels(editor: TfliteEditor, depthwise: Any, seen: Mapping[int, Seen]) -> np.ndarray:
    """Those that leave the least noise in the layer's output, if they get a range of their own."""
    before, after = seen[depthwise.inputs[0]], seen[depthwise.outputs[0]]
    channels = before.samples.shape[1]
    stored = editor.data_of(editor.subgraph.tensors[depthwise.inputs[1]])
    if stored is None or after.samples.shape[1] != channels:
        return np.zeros(channels, bool)
    gains = np.square(stored.view(np.float32).reshape(-1, channels), dtype=float).sum(0)
    highs = np.percentile(before.highs, _USUAL_PERCENTILE, 0).clip(min=0)
    lows = np.percentile(before.lows, 100 - _USUAL_PERCENTILE, 0).clip(max=0)

    order = np.argsort(highs - lows, kind="stable")
    rounding = np.square((highs - lows)[order] / 255) / 12  # in a range as wide as that channel
    gained = np.cumsum(gains[order])
    noise = gained * rounding + (gained[-1] - gained) * rounding[-1]  # the last is of one range
    is_noisy = noise[-1] > after.samples.var(0).sum() * 10 ** (-_NOISY_DB / 10)
    gains_enough = noise.min() < noise[-1] * 10 ** (-_LEAST_GAIN_DB / 10)
    count = noise.argmin() + 1 if is_noisy and gains_enough else 0
    return np.isin(np.arange(channels), order[:count])


def _run_twice(editor: TfliteEditor, split: _Split, seen: Mapping[int, Seen]) -> dict[int, Seen]:
    subgraph, depthwise = editor.subgraph, split.operators[-1]
    result, added, twins = depthwise.outputs[0], dict[int, Seen](), dict[int, int]()

    def tensor_like(number: int, holding: Seen) -> int:
        made = editor.add_tensor(subgraph, subgraph.tensors[number])
        added[made] = holding
        return made

    def twin_of(number: int) -> int:
        """Each run needs constants of its own, as a bias's scale follows from its input's."""
        stored = editor.data_of(subgraph.tensors[number]) if number >= 0 else None
        if stored is None:
            return twins.get(number, number)
        return editor.add_tensor(
            subgraph, subgraph.tensors[number], buffer=editor.add_buffer(stored.copy())
        )

    def masked(number: int, kept: np.ndarray) -> Any:
        ones = editor.schema.TensorT(shape=[len(kept)], type=editor.schema.TensorType.FLOAT32)
        buffer = editor.add_buffer(kept.astype(np.float32).view(np.uint8))
        mask = editor.add_tensor(subgraph, ones, buffer=buffer)
        return editor.new_operator("MUL", [number, mask], [tensor_like(result, seen[result])])

    second_run = [copy.copy(operator) for operator in split.operators]
    for twin in second_run:
        (output,) = twin.outputs
        holding = seen[output] if output == result else seen[output].of_channels(split.narrow)
        twins[output] = tensor_like(output, holding)
        twin.inputs, twin.outputs = list(map(twin_of, twin.inputs)), [twins[output]]
    depthwise.outputs = [tensor_like(result, seen[result])]
    halves = [masked(twins[result], split.narrow), masked(depthwise.outputs[0], ~split.narrow)]
    joined = editor.new_operator("ADD", [half.outputs[0] for half in halves], [result])
    place = subgraph.operators.index(depthwise) + 1
    subgraph.operators[place:place] = [*second_run, *halves, joined]
    return added
