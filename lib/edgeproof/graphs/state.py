"""Which outputs of a streaming model are its own inputs at the next step."""

import re
from collections.abc import Mapping, Sequence

from edgeproof.errors import StepError
from edgeproof.graphs.graph import Graph
from edgeproof.graphs.kv_cache import has_cache

State = Mapping[str, str]  # by each output, the input that it becomes
NONE = {"none": ""}  # as STATE=none gives it
_OF_AN_OUTPUT, _OF_AN_INPUT = "next|new|output|out|updated", "previous|prev|past|input|initial|in"


def state_by_names(
    inputs: Mapping[str, Sequence[object]], outputs: Mapping[str, Sequence[object]]
) -> State:
    """Of tensors with those shapes. A stream also takes something new, and gives something else: a
    denoiser's picture is no state."""

    state: dict[str, str] = {}
    for output, shape in outputs.items():
        alike = [
            name
            for name in inputs
            if _stems(name, _OF_AN_INPUT, "0") & _stems(output, _OF_AN_OUTPUT, "n")
            and _may_be_equal(inputs[name], shape)
        ]
        if len(alike) == 1 and alike[0] not in state.values():
            state[output] = alike[0]
    is_a_stream = len(state) < min(len(inputs), len(outputs))
    return state if is_a_stream else {}


def _stems(name: str, words: str, ending: str) -> set[str]:
    """Without a word that says which side it is on, or without an ending as in h0 and hn."""
    parts = [part for part in re.split(r"[._]", name.lower()) if not re.fullmatch(words, part)]
    stem = "".join(parts)
    return {stem, stem.removesuffix(ending)} - {""}


def _may_be_equal(first: Sequence[object], second: Sequence[object]) -> bool:
    sizes = zip(first, second, strict=False)
    return len(first) == len(second) and all(a == b or str in (type(a), type(b)) for a, b in sizes)


def state_of(graph: Graph, stated: State) -> State:
    """What the user has stated; or else what the graph's names and shapes show."""
    if stated == NONE or (not stated and (graph.stateful or has_cache(graph))):
        return {}
    for output, name in stated.items():
        if output not in graph.outputs or name not in graph.inputs:
            raise StepError(
                f"STATE pairs {output} with {name or 'nothing'}, but {graph.path} gives "
                f"{', '.join(graph.outputs)}, and takes {', '.join(graph.inputs)}. Write each pair "
                "as OUTPUT=INPUT."
            )
    shapes = ({n: t.shape or () for n, t in side.items()} for side in (graph.inputs, graph.outputs))
    return stated or state_by_names(*shapes)
