"""Named arrays in an .npz, read one at a time and written as a stream."""

import io
import math
import struct
import zipfile
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from tokenize import TokenError
from typing import IO, Any, Protocol, cast

import numpy as np

from edgeproof.errors import StepError, first_line
from edgeproof.storage import strict_json
from edgeproof.storage.files import atomic_file, existing_file

Arrays = dict[str, np.ndarray]

MAX_ARRAY_BYTES = 4 << 30
MAX_UNPACKED_BYTES = 256 << 30
_MOST_HEADER_BYTES = 1 << 16
_LENGTHS_IN_A_MEMBER = 26  # where its header gives those of its name and its extra field
_FACTS = 0x7065  # the id of our extra field in a zip member, which other readers step over
_UNREADABLE = (
    zipfile.BadZipFile, zlib.error, EOFError, ValueError, RuntimeError, TokenError, SyntaxError,
    OverflowError, OSError, TypeError, struct.error,
)  # fmt: skip


class NamedArrays(Protocol):
    path: Path

    @property
    def names(self) -> Collection[str]: ...

    def __getitem__(self, name: str) -> np.ndarray: ...

    def facts(self, name: str) -> dict[str, Any]:
        """What was stored with an array, beside its values."""


def from_bfloat16(bits: np.ndarray) -> np.ndarray:
    """NumPy lacks that type, and float32 holds it exactly."""
    wide = np.array(bits, np.uint32)
    wide <<= 16
    return wide.view(np.float32)


def widened(values: np.ndarray) -> np.ndarray:
    """float32 values, marked as having been bfloat16."""
    return values.view(np.dtype(np.float32, metadata={"widened_from": "bfloat16"}))


def stacked(items: Sequence[np.ndarray]) -> np.ndarray:
    """A sequence as one array. Smaller items are padded with what no value of theirs matches."""
    if not items:
        return np.zeros(0, np.float32)
    rank = max(item.ndim for item in items)
    items = [item.reshape((1,) * (rank - item.ndim) + item.shape) for item in items]
    dtype = np.result_type(*items)
    filler = {"f": -np.inf, "i": np.iinfo(np.int64).min, "U": ""}.get(dtype.kind, -1)
    shape = tuple(map(max, zip(*(item.shape for item in items), strict=True)))
    if all(item.shape == shape for item in items):
        return np.stack(items)
    whole = np.full((len(items), *shape), filler, np.int64 if dtype.kind in "biu" else dtype)
    for place, item in enumerate(items):
        whole[place][tuple(map(slice, item.shape))] = item
    return whole


@contextmanager
def _reading(source: object) -> Iterator[None]:
    try:
        yield
    except _UNREADABLE as error:
        raise StepError(
            f"{source} is cut short, or holds more than plain arrays ({first_line(error)}). "
            "Copy or record it again."
        ) from error


def _read_header(stream: IO[bytes]) -> bytes:
    """Of an .npy, with its magic string."""
    old = np.lib.format.read_magic(stream) == (1, 0)
    length = stream.read(2 if old else 4)
    return length + stream.read(min(int.from_bytes(length, "little"), _MOST_HEADER_BYTES))


@lru_cache(256)
def _parsed_header(header: bytes) -> tuple[tuple[int, ...], bool, np.dtype]:
    """The shape, whether it is in Fortran's order, and the type. Most cases share theirs."""
    formats, is_old = np.lib.format, header[2:3] == b"{"
    read = formats.read_array_header_1_0 if is_old else formats.read_array_header_2_0
    return read(io.BytesIO(header))


def _read_array(stream: IO[bytes], size: int, source: object) -> np.ndarray:
    """The header is judged first, as it may claim any size."""
    shape, in_fortran_order, dtype = _parsed_header(_read_header(stream))
    needed = math.prod(shape) * dtype.itemsize
    if needed > MAX_ARRAY_BYTES:
        raise StepError(f"{source} is over {MAX_ARRAY_BYTES >> 30} GiB. Record smaller cases.")
    if needed > size:
        raise EOFError(f"{needed} bytes of values are announced")
    if dtype.kind not in "biufUS":
        raise StepError(
            f"{source} has the type {dtype}, not plain numbers or text. Store it as such "
            "(bfloat16 as float32); pickled objects are never loaded."
        )
    if needed > SmallArrays.LARGEST:
        stream.seek(0)
        array: np.ndarray = np.lib.format.read_array(stream, allow_pickle=False)
    else:  # NumPy would parse the header again, which takes ten times as long as the rest
        order: Any = "F" if in_fortran_order else "C"
        array = np.ndarray(shape, dtype, bytearray(stream.read(needed)), order=order)
    return array.astype(dtype.newbyteorder("="), copy=False)


def read_npy(path: Path) -> np.ndarray:
    with existing_file(path).open("rb") as stream, _reading(path):
        return _read_array(stream, path.stat().st_size, path)


class SmallArrays:
    """Keeps those that were read, up to a fixed sum. Opening one costs far more than copying it."""

    LARGEST, _MOST_BYTES, _OVERHEAD = 1 << 14, 64 << 20, 200

    def __init__(self) -> None:
        self._kept: dict[str, np.ndarray] = {}
        self._bytes = 0

    def get(self, key: str, read: Callable[[], np.ndarray]) -> np.ndarray:
        if key in self._kept:
            return self._kept[key].copy()
        values = read()
        if values.nbytes <= self.LARGEST and self._bytes < self._MOST_BYTES:
            self._kept[key] = values.copy()
            self._bytes += values.nbytes + self._OVERHEAD
        return values


class ArrayFile:
    """An .npz from anyone: nothing is unpickled, and one large array is in memory at a time."""

    def __init__(self, path: Path, remedy: str = "Check the path.") -> None:
        self.path = existing_file(path, remedy)
        with _reading(path):
            self._zip = zipfile.ZipFile(path)
        self._file = cast(IO[bytes], self._zip.fp)
        members, self._small = self._zip.infolist(), SmallArrays()
        self._members = {member.filename.removesuffix(".npy"): member for member in members}
        if len(self._members) != len(members):
            raise StepError(f"{path} holds two arrays of one name. Give each case its own id.")
        if sum(member.file_size for member in members) > MAX_UNPACKED_BYTES:
            raise StepError(f"{path} unpacks to over {MAX_UNPACKED_BYTES >> 30} GiB. Split it.")

    @property
    def names(self) -> Collection[str]:
        return self._members.keys()

    def __getitem__(self, name: str) -> np.ndarray:
        if name not in self._members:
            raise StepError(f"{self.path} has no array {name!r}. Record it again.")
        return self._small.get(name, lambda: self._read(name))

    def _read(self, name: str) -> np.ndarray:
        member, source = self._members[name], f"{self.path}: array {name!r}"
        with _reading(source), self._open(member) as stream:
            return _read_array(stream, member.file_size, source)

    def _open(self, member: zipfile.ZipInfo) -> IO[bytes]:
        """zipfile takes several times as long to open a small member as to read it."""
        if member.compress_type != zipfile.ZIP_STORED or member.file_size > SmallArrays.LARGEST:
            return self._zip.open(member)
        self._file.seek(member.header_offset + _LENGTHS_IN_A_MEMBER)
        self._file.seek(sum(struct.unpack("<2H", self._file.read(4))), io.SEEK_CUR)
        content = self._file.read(member.file_size)
        if zlib.crc32(content) != member.CRC:
            raise zipfile.BadZipFile("its checksum is wrong")
        return io.BytesIO(content)

    def facts(self, name: str) -> dict[str, Any]:
        member = self._members[name]
        facts, extra = {"widened_from": member.comment.decode(errors="replace")}, member.extra
        while len(extra) >= 4:
            field, size = struct.unpack_from("<2H", extra)
            if field == _FACTS:
                stored = strict_json.parse(extra[4 : 4 + size], self.path)
                facts |= stored if isinstance(stored, dict) else {}
            extra = extra[4 + size :]
        return facts

    def __enter__(self) -> "ArrayFile":
        return self

    def __exit__(self, *_: object) -> None:
        self._zip.close()


@lru_cache(256)
def _header_for(shape: tuple[int, ...], dtype: np.dtype) -> bytes:
    np.lib.format.write_array(stream := io.BytesIO(), np.zeros(shape, dtype), allow_pickle=False)
    return stream.getvalue()[: stream.tell() - math.prod(shape) * dtype.itemsize]


def _write_array(stream: IO[bytes], values: np.ndarray) -> None:
    if values.nbytes <= SmallArrays.LARGEST and values.flags.c_contiguous:
        stream.write(_header_for(values.shape, values.dtype) + values.tobytes())
    else:
        np.lib.format.write_array(stream, values, allow_pickle=False)


def write_arrays(
    path: Path,
    arrays: Iterable[tuple[str, Any]],
    compress: bool = False,
    facts: Mapping[str, dict[str, Any]] | None = None,
) -> None:
    """Write an .npz from a stream of arrays. The same arrays give the same bytes on any system.

    An array that was widened from a type that NumPy lacks keeps that name as its zip comment.
    `facts` is read after the last array, and goes into the zip's index, where `np.load` ignores it.
    """
    with atomic_file(path) as stream, zipfile.ZipFile(stream, "w") as archive:
        for name, array in arrays:
            member = zipfile.ZipInfo(f"{name}.npy")
            member.create_system = 3
            member.compress_type = zipfile.ZIP_DEFLATED if compress else zipfile.ZIP_STORED
            values = np.asarray(array)
            member.comment = dict(values.dtype.metadata or {}).get("widened_from", "").encode()
            with archive.open(member, "w", force_zip64=True) as target:
                _write_array(target, values.view(values.dtype.str))
        for name, stated in (facts or {}).items():
            text = strict_json.encode(stated, indent=None)
            archive.getinfo(f"{name}.npy").extra = struct.pack("<2H", _FACTS, len(text)) + text
