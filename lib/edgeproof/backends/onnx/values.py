"""Read the TensorProto and SequenceProto files of ONNX's test data, without `onnx`."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from edgeproof.backends.onnx.protobuf import MALFORMED, Message, ProtobufReader
from edgeproof.backends.onnx.reading import TYPES
from edgeproof.errors import StepError
from edgeproof.storage.arrays import MAX_ARRAY_BYTES, from_bfloat16, stacked, widened


@contextmanager
def _opened(path: Path) -> Iterator[tuple[ProtobufReader, Message]]:
    if path.stat().st_size > MAX_ARRAY_BYTES:
        raise StepError(f"{path} is over {MAX_ARRAY_BYTES >> 30} GiB. Record smaller cases.")
    reader = ProtobufReader(path.read_bytes())
    try:
        yield reader, reader.message(range(len(reader.data)))
    except (*MALFORMED, OverflowError):
        raise StepError(
            f"{path} is cut short, or is not an ONNX tensor of numbers or text. Write it again."
        ) from None


def read_name(path: Path, sequence: bool) -> str:
    with _opened(path) as (reader, message):
        return reader.text(
            [span for span in message[1 if sequence else 8] if isinstance(span, range)]
        )


def read_value(path: Path, sequence: bool) -> np.ndarray:
    with _opened(path) as (reader, message):
        if sequence and message[3]:
            return stacked([tensor_values(reader, item) for item in reader.messages(message[3])])
        return tensor_values(reader, message)


def tensor_values(reader: ProtobufReader, tensor: Message) -> np.ndarray:
    name, shape = TYPES[tensor[2][-1]], list(reader.integers(tensor[1]))
    if name == "str":
        return np.array([reader.text([span]) for span in tensor[6]]).reshape(shape)
    dtype = np.dtype("u2" if name == "bfloat16" else name)
    if spans := tensor[9] + tensor[4] + tensor[10]:
        values = np.frombuffer(b"".join(reader.data[s.start : s.stop] for s in spans), dtype)
    else:  # as numbers of any length, which hold the bits of halves too
        numbers = np.fromiter(reader.integers(tensor[5] + tensor[7] + tensor[11]), np.uint64)
        values = numbers.astype(f"u{dtype.itemsize}").view(dtype)
    return (widened(from_bfloat16(values)) if name == "bfloat16" else values).reshape(shape)


class TestData:
    """Each folder is a case. A file counts by the name in it if the graph has that, or else by
    its number, as ONNX's own test runner reads it."""

    def __init__(
        self,
        path: Path,
        files: list[Path],
        sides: dict[str, Sequence[str]],
        sequences: Collection[str],
    ) -> None:
        self.path = path
        self._files: dict[str, tuple[Path, bool]] = {}
        for file in files:
            side, _, number = file.stem.partition("_")
            known = sides[side]
            placed = known[int(number)] if int(number) < len(known) else file.stem
            tensor = named if (named := read_name(file, placed in sequences)) in known else placed
            suffix = ":output" if side == "output" and tensor in sides["input"] else ""
            name = f"{file.resolve().parent.name}_{tensor}{suffix}"
            if name in self._files:
                raise StepError(
                    f"{file} and {self._files[name][0]} both hold {tensor!r}. Remove one."
                )
            self._files[name] = file, tensor in sequences

    @property
    def names(self) -> Collection[str]:
        return self._files.keys()

    def __getitem__(self, name: str) -> np.ndarray:
        return read_value(*self._files[name])

    def facts(self, name: str) -> dict[str, Any]:
        return dict(self[name].dtype.metadata or {})
