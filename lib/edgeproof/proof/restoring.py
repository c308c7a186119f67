"""Write the restored graph: the checkpoint's weights in place of the rounded ones, and no rounding
of activations. It is kept in cache/proofs/, with what was found of each weight."""

import json
import math
import shutil
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from edgeproof.backends.registry import backend_of, is_graph, read_graph
from edgeproof.console import progress
from edgeproof.errors import StepError
from edgeproof.graphs import Graph
from edgeproof.graphs.quantized import NotUnderstood, Places, Quantized
from edgeproof.proof.checkpoint import Checkpoint, float_constants
from edgeproof.proof.weights import Measured, Restorer, is_matrix, lost_matrices
from edgeproof.recording.model_file import model_file
from edgeproof.storage import strict_json
from edgeproof.storage.files import HashedFile, atomic_folder, exclusive, relative, sha256_file
from edgeproof.storage.keys import code_key, content_key

FACTS = "weights.json"
TUNED = "edgeproof:tuned"  # in a graph's metadata: the fingerprints of what we tuned


@dataclass(frozen=True)
class Weights:
    """Where a model's own weights lie, each file with its hash."""

    files: dict[Path, str] = field(default_factory=dict)
    why_none: str = "the model's weights were not at hand"

    @classmethod
    def of(cls, reference: Path, about: dict[str, Any], given: Sequence[Path] = ()) -> "Weights":
        """Those that are given; or else those that the reference points to, if they are intact."""
        if given:
            return cls({file: _hash_with_its_data(file) for file in given})
        with suppress(LookupError, TypeError, ValueError):
            listed = {}
            for entry in about["weights"]:
                paths = [reference.parent / path for path in entry["paths"]] or [
                    model_file(reference)
                ]
                intact = (p for p in paths if p.is_file() and sha256_file(p) == entry["sha256"])
                if not (file := next(intact, None)):
                    return cls(why_none="the weights that the reference names are gone or changed")
                listed[file] = str(entry["sha256"])
            return cls(listed)
        return cls()


def _hash_with_its_data(file: Path) -> str:
    if not is_graph(file):
        return sha256_file(file)
    return content_key(files=list(map(sha256_file, read_graph(file).files)))


def pointers(files: Sequence[Path], reference: Path) -> list[dict[str, Any]]:
    """By which a reference finds its model's weights, whether it moves with them or alone."""
    return [
        {
            "paths": [relative(file, reference.parent), str(file.absolute())],
            "sha256": sha256_file(file),
        }
        for file in files
    ]


@dataclass(frozen=True)
class Restored:
    folder: Path
    facts: dict[str, Any]
    hashed: list[HashedFile]

    @classmethod
    def read(cls, folder: Path) -> "Restored":
        facts = strict_json.read_cached(folder / FACTS)
        hashed = [HashedFile.of(folder / name) for name in facts["files"]]
        if [file.sha256 for file in hashed] != list(facts["files"].values()):
            raise StepError(f"{folder} is damaged. Run the check again.")
        return cls(folder, facts, hashed)

    @property
    def measured(self) -> list[Measured]:
        return [Measured(**entry) for entry in self.facts["measured"]]

    def graph(self, like: Graph) -> Graph:
        main, *others = (file.path for file in self.hashed)
        return replace(read_graph(main, like.signature), external_files=tuple(others))


def restorer_for(
    graph: Graph, files: Sequence[Path], unfolded: Collection[str] = ()
) -> tuple[Checkpoint, Restorer]:
    checkpoint, stored = Checkpoint(files), float_constants(graph).values()
    long = (t for t in stored if 1 < max(t.shape, default=0) == math.prod(t.shape) < 1 << 16)
    vectors = [t.read().ravel().astype(np.float32) for t in long] if files else []
    return checkpoint, Restorer(checkpoint, vectors, unfolded)


def restore(
    root: Path, graph: Graph, hashes: Sequence[str], weights: Weights, unfolded: Sequence[str] = ()
) -> Restored:
    """`hashes` are those of the graph's files. Raises `NotUnderstood`."""
    with exclusive(folder := _folder(root, hashes, weights, unfolded)):
        with suppress(StepError, OSError, LookupError):
            return Restored.read(folder)
        if (needed := 4 * sum(graph.weights.values())) > shutil.disk_usage(folder.parent).free:
            room = f"free {needed / 1e9:.1f} GB under cache/"
            raise NotUnderstood("its weights in fp32 do not fit on the disk", room)
        with atomic_folder(folder) as partial:
            facts = _write(graph, list(weights.files), unfolded, partial)
            hashed = [HashedFile.of(partial / name) for name in facts.pop("written")]
            facts.update(graph_sha256=hashes, files={f.path.name: f.sha256 for f in hashed})
            strict_json.write_cached(partial / FACTS, facts)
        moved = [replace(file, path=folder / file.path.name) for file in hashed]
        return Restored(folder, strict_json.plain(facts), moved)


def _folder(root: Path, hashes: Sequence[str], weights: Weights, unfolded: Sequence[str]) -> Path:
    made_of = {"graph": hashes, "weights": [*weights.files.values()], "unfolded": unfolded}
    return root / "cache" / "proofs" / content_key(**made_of, code=code_key())[:20]


def _write(
    graph: Graph, files: Sequence[Path], unfolded: Collection[str], folder: Path
) -> dict[str, Any]:
    checkpoint, restorer = restorer_for(graph, files, unfolded)
    try:
        copies = backend_of(graph).in_float(graph)
        count, places, paths = sum(len(copy.weights) for copy in copies), Places(), list[str]()
        with progress("restoring the weights" if count > 200 else "", count) as advance:

            def values(weight: Quantized) -> np.ndarray:
                advance(1)
                return restorer.restore(weight)

            for copy in copies:
                copy.weights.sort(key=lambda weight: not is_matrix(weight))
                path, own = copy.write(folder, values)
                paths, places = [*paths, path.name], {**own, **places}
    except (
        ValueError,
        LookupError,
        TypeError,
    ) as error:  # a form that a runtime takes, and we do not
        raise NotUnderstood(f"its quantized tensors cannot be read ({error})") from error
    ours = None
    with suppress(KeyError, ValueError):
        ours = json.loads(copies[0].metadata[TUNED])
    return {
        "written": list(dict.fromkeys([*paths, *sorted(path.name for path in folder.iterdir())])),
        "has_originals": bool(files),
        "measured": list(map(asdict, restorer.measured)),
        "lost": lost_matrices(checkpoint, restorer.measured, restorer.unpaired),
        "unpaired": {weight.name: places[weight.name] for weight in restorer.unpaired},
        "nodes": {w.name: list(w.nodes) for copy in copies for w in copy.weights},
        "ours": ours,
    }


def tuning_note(graph: Graph, originals: Sequence[Path]) -> str:
    """For the metadata of a graph that we quantized: which matrices we tuned, and from what."""
    restorer = restorer_for(graph, originals)[1]
    with suppress(NotUnderstood):
        for weight in filter(is_matrix, backend_of(graph).in_float(graph)[0].weights):
            restorer.restore(weight)
    return json.dumps(fingerprints(restorer.measured))


def fingerprints(measured: Sequence[Measured]) -> list[Any]:
    return [found.fingerprint for found in measured if not found.is_on_grid]


def keep_for_noted_graph(root: Path, restored: Restored, noted: Graph, weights: Weights) -> None:
    """The note changes the graph's hash, but not its restored form, which the proof will need."""
    hashes = list(map(sha256_file, noted.files))
    with exclusive(folder := _folder(root, hashes, weights, ())):
        facts = {**restored.facts, "ours": fingerprints(restored.measured), "graph_sha256": hashes}
        strict_json.write_cached(restored.folder / FACTS, facts)
        shutil.rmtree(folder, ignore_errors=True)
        restored.folder.rename(folder)
