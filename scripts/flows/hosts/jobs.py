"""Turn a step's command line into a job for a host: what it reads, and its paths there."""

import posixpath
from collections.abc import Sequence
from pathlib import Path

from edgeproof import flags
from edgeproof.graphs import read_graph
from edgeproof.hosts.mirror import Mirror
from edgeproof.hosts.remote import Job
from edgeproof.storage import strict_json
from edgeproof.storage.store import file_stem
from flows.models import hub
from flows.models.families import DEFAULT_MODEL
from flows.row import records, reports
from flows.row.model_io import ModelIO
from flows.row.parts import stem

_WRITTEN = ("--report", "--output", "--output-dir", "--root")
_NO_PATHS = (
    "--ep-dir",
    "--provider",
    "--tag",
    "--cluster",
    "--precision",
    "--signature",
    "--meaning",
    "--rename",
)
_RUNTIMES = {".tflite": "ai_edge_litert", ".onnx": "onnxruntime"}


class Command:
    """A script and its arguments, as (flag, value) pairs; a bare word has no flag."""

    def __init__(self, argv: Sequence[str], host: str) -> None:
        self.script = Path(argv[0]).name.removesuffix(".py") + ".py"
        self.pairs: list[tuple[str, str | None]] = []
        for word in argv[1:]:
            if word.startswith("--"):
                flag, equals, value = word.partition("=")
                self.pairs.append((flag, value if equals else None))
            elif self.pairs and self.pairs[-1][0] and self.pairs[-1][1] is None:
                self.pairs[-1] = self.pairs[-1][0], word
            else:
                self.pairs.append(("", word))
        self._separate = {word for word in argv[1:] if word.startswith("--")}
        self.root = flags.path(self.value("--root") or ".")
        self.mirror = Mirror.of(self.root, host)

    def value(self, flag: str) -> str | None:
        return dict(self.pairs).get(flag)

    @property
    def _variant(self) -> str:
        return next((v for flag, v in self.pairs if not flag and v in flags.PRECISIONS), "")

    @property
    def report(self) -> Path | None:
        """Where the step's verdict will come home to."""
        if given := self.value("--report"):
            path = flags.path(given)
        elif self.script == "check_row.py":
            length = reports.length_of(self.root / (self.value("--tflite") or ""), self.root)
            path = self.root / "results" / f"{stem(length)}.json"
        elif self.script == "check_variant.py":
            path = self.root / "validation" / f"{self._variant}.json"
        elif self.script == "score_row.py":
            path = self.root / "results" / f"score_{file_stem(self.value('--tag') or '')}.json"
        else:
            return None
        return self.mirror.home(self.mirror.there(path))

    def job(self, also_send: Sequence[Path]) -> Job:
        job = Job(self.mirror, [self.script], modules=["numpy"])
        pairs = self.pairs
        if self.script in ("check_row.py", "score_row.py"):
            model = self._send_row_model(job)
            pairs = [*(pair for pair in pairs if pair[0] != "--model"), ("--model", model)]
        if self.script == "check_variant.py":
            suffix = "" if self._variant == "fp32" else f"_{self._variant}"
            graph = self.root / "onnx" / f"model{suffix}.onnx"
            names = "fixtures.json", "reference.json", "reference.npz"
            _send(job, graph, *(self.root / "validation" / name for name in names))
        for flag, value in pairs:
            there = value if value is None else self._on_host(job, flag, value)
            apart = flag in self._separate or not flag
            job.argv += [w for w in (flag, there) if w] if apart else [f"{flag}={there}"]
        if self.script == "check_variant.py" and not self.value("--root"):
            job.argv.append("--root=.")
        _send(job, *also_send)
        if self.value("--cluster"):
            job.modules.append("distributed")
        return job

    def _on_host(self, job: Job, flag: str, value: str) -> str:
        path, there = flags.path(value), self.mirror.there
        if flag in _WRITTEN or (flag == "--model" and job.model):
            return there(path)
        if flag in ("--tflite", "--hidden-dir"):  # relative to the root
            _send(job, self.root / path)
            return posixpath.relpath(f"/{there(self.root / path)}", f"/{there(self.root)}")
        if flag in _NO_PATHS or value in flags.PRECISIONS or not value or not _exists(path):
            return value
        _send(job, path)
        return there(path)

    def _send_row_model(self, job: Job) -> str:
        """Of the model, only the config and the shards with the embeddings and the head."""
        listing = strict_json.read(self.root / records.RECORDS, "Make it with record_rows.py.")
        recorded = records.recorded_model(self.root, listing)
        source = hub.resolve(self.value("--model") or recorded or DEFAULT_MODEL)
        job.model = source.name
        made = (
            self.root / name
            for name in ("ref", records.RED_ARMS, records.TORCH_CHECK, records.FLOAT64_RUNS)
        )
        _send(job, *ModelIO(source.folder).files, *filter(Path.exists, made))
        return str(source.folder)


def _exists(path: Path) -> bool:
    try:
        return path.exists()
    except OSError:  # a word that is too long to be a path
        return False


def _send(job: Job, *paths: Path) -> None:
    for path in paths:
        if path.is_dir():
            job.inputs += sorted(file for file in path.rglob("[!.]*") if file.is_file())
            continue
        job.inputs += read_graph(path).files if path.suffix.lower() == ".onnx" else [path]
        if runtime := _RUNTIMES.get(path.suffix.lower()):
            job.modules.append(runtime)
