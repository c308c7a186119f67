"""Which quantizer feeds each matrix, and which matrices come last before each quantizer."""

import os
from collections.abc import Collection, Iterable, Iterator, Mapping

from edgeproof.graphs.copies import Operation
from edgeproof.graphs.quantized import InFloat, Quantizer

_LOOKUPS = ("EMBEDDING_LOOKUP", "EmbedLayerNormalization", "GATHER", "GATHER_ND", "Gather")


def quantizer_before_each(graph: InFloat, matrices: Collection[str]) -> dict[str, Quantizer]:
    latest = {quantizer.tensor: quantizer for quantizer in graph.quantizers}
    found: dict[str, Quantizer] = {}
    for operation, used in _with_their_matrices(graph.operations(), matrices):
        before = next((latest[name] for name in operation.inputs if name in latest), None)
        if before and used:
            found |= dict.fromkeys(used, before)
        elif before and len(operation.inputs) <= 2:
            latest |= dict.fromkeys(set(operation.outputs) - latest.keys(), before)
    return found


def tables(graph: InFloat, matrices: Collection[str]) -> set[str]:
    """Those whose rows are looked up, so that an input may never reach some."""
    operations = _with_their_matrices(graph.operations(), matrices)
    return {name for operation, used in operations if operation.name in _LOOKUPS for name in used}


def module_of_each_quantizer(graph: InFloat, modules: Mapping[str, str]) -> dict[str, str]:
    """`modules` has that of each matrix. Where two branches meet, it is the one that holds both."""
    found: dict[str, str] = {}
    for operation, used in _with_their_matrices(graph.operations(), modules):
        before = [modules[name] for name in used] or [found.get(x, "") for x in operation.inputs]
        if known := list(filter(None, before)):
            shared = os.path.commonprefix([name.split(".") for name in known])
            found |= dict.fromkeys(operation.outputs, ".".join(shared) or known[-1])
    return {quantizer.tensor: found.get(quantizer.tensor, "") for quantizer in graph.quantizers}


def _with_their_matrices(
    operations: Iterable[Operation], matrices: Collection[str]
) -> Iterator[tuple[Operation, list[str]]]:
    """Without the operations that only hand a matrix on."""
    holds = {name: name for name in matrices}
    for operation in operations:
        used = [holds[name] for name in operation.inputs if name in holds]
        if used and len(operation.inputs) == 1:
            holds |= dict.fromkeys(operation.outputs, used[0])
        else:
            yield operation, used
