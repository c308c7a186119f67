"""Turn a step's command line into a job for a host, by the files that its script declares."""

import posixpath
import subprocess
import sys
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path

from edgeproof.backends.registry import backend_of, is_graph, read_graph
from edgeproof.errors import StepError
from edgeproof.graphs import Graph
from edgeproof.steps.files import Files, written
from edgeproof.storage import strict_json
from flows.hosts.mirror import Mirror
from flows.hosts.remote import Job


class Command:
    def __init__(self, script: Path, words: Sequence[str], host: str) -> None:
        listed = subprocess.run(
            [sys.executable, script, "--list-files", "--prepare", *words], stdout=subprocess.PIPE
        )
        if listed.returncode or not listed.stdout.startswith(b"{"):  # bad flags, or --help
            sys.stdout.buffer.write(listed.stdout)
            sys.exit(listed.returncode and 2)
        self._script, self._words = script, words
        self._files = Files(**strict_json.parse(listed.stdout.decode(), script))
        self._mirror = Mirror.of(Path(self._files.root), host)

    @property
    def report(self) -> Path | None:
        """Where the step's verdict will come home to."""
        report, mirror = self._files.report, self._mirror
        return mirror.home(mirror.there(Path(report))) if report else None

    @property
    def root(self) -> Path:
        return Path(self._files.root)

    @property
    def report_on_the_host(self) -> Path | None:
        """The place that the step was given for its report."""
        return Path(self._files.report) if self._files.report else None

    def job(self, also_send: Sequence[Path]) -> Job:
        files = self._files
        if files.error:
            raise StepError(files.error)
        job = Job(self._mirror, [self._script.name, *self._words_there()], files)
        job.modules += ["numpy", *files.modules]
        for path in [*map(Path, files.reads), *also_send]:
            if path.is_dir():
                job.inputs += sorted(file for file in path.rglob("[!.]*") if file.is_file())
                continue
            if is_graph(path):
                job.inputs += [*(graph := read_graph(path)).files, *self._fp16_copy(graph)]
                job.modules.append(backend_of(graph).module)
            else:
                job.inputs.append(path)
        return job

    def _fp16_copy(self, graph: Graph) -> list[Path]:
        """Built here, as a host need not have `onnx`."""
        copy = backend_of(graph).fp16_copy(graph, Path(self._files.root))
        if not (self._files.rounds_fp16 and copy) or copy.obstacle:
            return []
        return [copy.write_for_a_host()]

    def _words_there(self) -> list[str]:
        """The last of a flag's values counts, so the host's paths are simply added."""
        files, there = self._files, self._mirror.there
        paths = {flag: there(Path(path)) for flag, path in files.flags.items()}
        for flag, path in files.flags_from_root.items():
            paths[flag] = posixpath.relpath(f"/{there(Path(path))}", f"/{there(Path(files.root))}")
        bare = {Path(files.flags[""]): paths.pop("")} if "" in paths else {}
        words = [
            bare.get(written(word), word)
            for before, word in pairwise(["", *self._words])
            if not {before, word.partition("=")[0]}.intersection(files.left_out)
        ]
        return [*words, *(f"{flag}={path}" for flag, path in paths.items())]
