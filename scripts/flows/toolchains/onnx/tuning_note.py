"""Say in an ONNX graph's metadata which of its matrices we tuned, so that it can be proven."""

import json
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from edgeproof.backends.onnx.editing import OnnxFile, metadata_entry
from edgeproof.graphs import Graph
from edgeproof.graphs.quantized import NotUnderstood
from edgeproof.proof.restoring import TUNED, Weights, fingerprints, keep_for_noted_graph, restore
from edgeproof.storage.files import sha256_file


def note_tuned(root: Path, graph: Graph, originals: Sequence[Path]) -> None:
    if TUNED in OnnxFile(graph.path).metadata:
        return
    weights = Weights.of(graph.path, {}, originals)
    with suppress(NotUnderstood):
        restored = restore(root, graph, list(map(sha256_file, graph.files)), weights)
        with graph.path.open("ab") as stream:
            stream.write(metadata_entry(TUNED, json.dumps(fingerprints(restored.measured))))
        keep_for_noted_graph(root, restored, graph, weights)
