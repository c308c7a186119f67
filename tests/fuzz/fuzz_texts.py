"""Users' texts. The first byte picks the kind of file."""

import tempfile
from pathlib import Path

from edgeproof.storage.store import file_stem
from flows.inputs.texts import read_texts

_SUFFIXES = ".txt", ".csv", ".jsonl", ".tsv"
SEEDS = [
    b"\0one\ntwo",
    b'\1title\nid;text\na;"b;c"\n',
    b'\2{"id": 1, "text": "a"}\n"b"',
    b"\3text\na",
]


def one_input(data: bytes) -> None:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "texts" + _SUFFIXES[sum(data[:1]) % len(_SUFFIXES)])
        path.write_bytes(data[1:])
        for text in read_texts(path):
            assert text.text.strip() and Path(folder, file_stem(text.id)).parent == Path(folder)
