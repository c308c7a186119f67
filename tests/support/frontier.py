"""Small traces, tiny real tokenizers, and the two fixture steps run in this process."""

import contextlib
import csv
import io
import json
import os
import runpy
import sys
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

from support.steps import REPO

CELLS = ("--cell=1:8:4096", "--cell=4:16:4096")
CHAT_TEMPLATE = (
    "{% if tools %}<|open|>tools\n{{ tools | tojson }}<|close|>\n{% endif %}"
    "{% for m in messages %}"
    "{% if m.role == 'refused' %}{{ raise_exception(m.content) }}{% endif %}"
    "<|open|>{{ m.role }}\n{{ m.content }}"
    "{% for call in m.tool_calls or [] %}{{ call.function.arguments | tojson }}{% endfor %}"
    "<|close|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|open|>assistant\n{% endif %}"
)


@dataclass
class Outcome:
    returncode: int
    stdout: str
    stderr: str

    @property
    def flags(self):
        return json.loads(self.stdout)["red_flags"]


def run(script, *arguments):
    out, err = io.StringIO(), io.StringIO()
    with (
        mock.patch.object(sys, "argv", [script, *map(str, arguments)]),
        mock.patch.object(sys, "path", list(sys.path)),
        mock.patch.dict(os.environ),
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(err),
    ):
        code = runpy.run_path(str(REPO / "scripts" / script))["main"]()
    print(err.getvalue())
    return Outcome(code, out.getvalue(), err.getvalue())


def write_rows(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    lines = (json.dumps(row, ensure_ascii=False) + "\n" for row in rows)
    path.write_bytes("".join(lines).encode())
    return path


def token_rows(count=40):
    """Conversations of two turns under one system prompt, spread evenly over both bands."""
    return [
        {
            "request_id": f"q{n}",
            "session_id": f"s{n // 2}",
            "sampling_u": (n // 2) / (count // 2),
            "timestamp": 1.5 * n,
            "output_length": 5 + n,
            "prompt_token_ids": [*range(700, 732), *[900 + n // 2] * (20 + 20 * (n % 2))],
        }
        for n in range(count)
    ]


def with_content(make):
    """`token_rows`, with the fields that `make(n)` gives in place of the token ids."""
    rows = token_rows()
    for n, row in enumerate(rows):
        del row["prompt_token_ids"]
        row.update(make(n))
    return rows


class Site:
    """One user's folders: a trace, a private root and a public output."""

    def __init__(self, folder):
        self.folder = Path(folder)
        self.trace = self.folder / "trace.jsonl"
        self.private, self.output = self.folder / "private", self.folder / "public"
        self.pilot = self.private / "pilot_manifest.json"
        self.windows = self.private / "source_windows.json"
        self.manifest = self.output / "manifest.json"

    def plan(self, *extra, rows=None, cells=(*CELLS, "--pool-size=8")):
        if rows is not None:
            write_rows(self.trace, rows)
        words = ["--trace", self.trace, "--private-root", self.private, *cells, *extra]
        return run("plan_pilot.py", *words)

    def prepare_words(self, *extra):
        return [
            *("--pilot-manifest", self.pilot, "--source-windows", self.windows),
            *("--source-window-id", "w0", "--private-root", self.private, "--expect-cells", 2),
            *("--output", self.output, "--public-manifest", self.manifest, *extra),
        ]

    def prepare(self, *extra):
        return run("prepare_fixtures.py", *self.prepare_words(*extra))

    def both(self, rows, *shared):
        assert self.plan(*shared, rows=rows).returncode == 0
        return self.prepare(*shared)

    def fixture(self, name="tp4_mns16_low1"):
        return self.output / "fixtures" / f"fidelity_p1_{name}"

    def refuses(self, outcome, *words):
        """An input error: exit 2, one line that holds `words`, and no public manifest."""
        assert (outcome.returncode, outcome.stdout) == (2, "")
        assert len(outcome.stderr.splitlines()) == 1
        assert [word for word in words if word not in outcome.stderr] == []
        assert str(self.folder) not in outcome.stderr
        assert not self.manifest.exists()


def load(path):
    return json.loads(path.read_bytes())


def load_lines(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def table(path):
    with path.open(newline="") as stream:
        return list(csv.DictReader(stream))


@contextlib.contextmanager
def edited(path):
    document = load(path)
    yield document
    path.write_text(json.dumps(document))


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


def save_tokenizer(folder, *, metaspace=False, strip=False, extra=(), **settings):
    """A byte-pair tokenizer with a chat template, which puts <s> before a plain prompt."""
    from tokenizers import AddedToken, Tokenizer, models, pre_tokenizers, processors, trainers
    from transformers import PreTrainedTokenizerFast

    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = (
        pre_tokenizers.Metaspace(prepend_scheme="first")
        if metaspace
        else pre_tokenizers.ByteLevel(add_prefix_space=False)
    )
    special = [
        AddedToken(text, special=True, normalized=False, lstrip=strip)
        for text in ("<s>", "<|open|>", "<|close|>", *extra)
    ]
    trainer = trainers.BpeTrainer(
        vocab_size=330,
        special_tokens=special,
        initial_alphabet=[*pre_tokenizers.ByteLevel.alphabet(), "\n"],
        show_progress=False,
    )
    backend.train_from_iterator(["the user asks and the assistant answers the question"], trainer)
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    backend.enable_truncation(24)  # as some published tokenizers have it; the steps turn it off
    settings = {"chat_template": CHAT_TEMPLATE, "bos_token": "<s>", **settings}
    PreTrainedTokenizerFast(tokenizer_object=backend, **settings).save_pretrained(folder)
    return folder
