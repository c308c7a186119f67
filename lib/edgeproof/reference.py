"""Recorded inputs and PyTorch outputs: an .npz of `<case>_<tensor>` arrays, read case by case."""

import math
import zipfile
import zlib
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from tokenize import TokenError
from typing import IO, Any

import numpy as np

from edgeproof.errors import StepError, first_line
from edgeproof.files import atomic_file, existing_file

Arrays = dict[str, np.ndarray]

MAX_ARRAY_BYTES = 4 << 30
MAX_UNPACKED_BYTES = 256 << 30
ONLY_CASE = "case"
_UNREADABLE = (
    zipfile.BadZipFile, zlib.error, EOFError, ValueError, RuntimeError, TokenError, SyntaxError,
    OverflowError, OSError,
)  # fmt: skip


@contextmanager
def _reading(source: object) -> Iterator[None]:
    try:
        yield
    except _UNREADABLE as error:
        raise StepError(
            f"{source} is cut short, or holds more than plain arrays ({first_line(error)}). "
            "Copy or record it again."
        ) from error


def _read_array(stream: IO[bytes], size: int, source: object) -> np.ndarray:
    # The header is read first, because NumPy allocates whatever size it claims.
    formats = np.lib.format
    old = formats.read_magic(stream) == (1, 0)
    shape, _, dtype = (formats.read_array_header_1_0 if old else formats.read_array_header_2_0)(
        stream
    )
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
    stream.seek(0)
    array: np.ndarray = formats.read_array(stream, allow_pickle=False)
    return array.astype(dtype.newbyteorder("="), copy=False)


def read_npy(path: Path) -> np.ndarray:
    with existing_file(path).open("rb") as stream, _reading(path):
        return _read_array(stream, path.stat().st_size, path)


class ArrayFile:
    """An .npz from anyone: nothing is unpickled, and one array is in memory at a time."""

    def __init__(self, path: Path, remedy: str = "Check the path.") -> None:
        self.path = existing_file(path, remedy)
        with _reading(path):
            self._zip = zipfile.ZipFile(path)
        members = self._zip.infolist()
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
        member, source = self._members[name], f"{self.path}: array {name!r}"
        with _reading(source), self._zip.open(member) as stream:
            return _read_array(stream, member.file_size, source)

    def __enter__(self) -> "ArrayFile":
        return self

    def __exit__(self, *_: object) -> None:
        self._zip.close()


def write_arrays(path: Path, arrays: Iterable[tuple[str, Any]], compress: bool = False) -> None:
    """Write an .npz from a stream of arrays. The same arrays give the same bytes on any system.

    An array that was widened from a type that NumPy lacks keeps that name as its zip comment.
    """
    with atomic_file(path) as stream, zipfile.ZipFile(stream, "w") as archive:
        for name, array in arrays:
            member = zipfile.ZipInfo(f"{name}.npy")
            member.create_system = 3
            member.compress_type = zipfile.ZIP_DEFLATED if compress else zipfile.ZIP_STORED
            values = np.asarray(array)
            member.comment = dict(values.dtype.metadata or {}).get("widened_from", "").encode()
            with archive.open(member, "w", force_zip64=True) as target:
                np.lib.format.write_array(target, values.view(values.dtype.str), allow_pickle=False)


class Reference:
    """The cases of an array file, seen through the names of one graph's tensors.

    `aliases` gives the stored name of a tensor where it differs from the graph's.
    Every array must be accounted for: `unmatched` lists tensors that the graph lacks.
    """

    def __init__(
        self,
        arrays: ArrayFile,
        inputs: Collection[str],
        outputs: Collection[str],
        aliases: Mapping[str, str] | None = None,
    ) -> None:
        self.path = arrays.path
        self.input_names, self.output_names = list(inputs), list(outputs)
        self._arrays = arrays
        self._stored = {name: (aliases or {}).get(name, name) for name in [*inputs, *outputs]}
        self._prefixes = self._find_cases()
        self.cases = list(self._prefixes)
        self.unmatched = self._unmatched_tensors()

    def inputs(self, case: str) -> Arrays:
        return self._read(case, self.input_names)

    def outputs(self, case: str) -> Arrays:
        outputs = self._read(case, self.output_names)
        for name, values in outputs.items():
            if values.dtype.kind == "f" and (np.isnan(values) | np.isposinf(values)).any():
                raise StepError(
                    f"{self.path}: the reference itself has NaN or +inf in {name!r} of case "
                    f"{case!r}. Mend the model or its input, and record it again."
                )
        return outputs

    def _read(self, case: str, names: Iterable[str]) -> Arrays:
        return {name: self._arrays[self._prefixes[case] + self._stored[name]] for name in names}

    def _find_cases(self) -> dict[str, str]:
        """Each case and the prefix of its arrays. One that lacks an array is refused."""
        names, tensors = self._arrays.names, list(self._stored.values())
        if not names:
            raise StepError(f"{self.path} holds no arrays. Record at least one case.")
        # `a_attention_mask` may be (a, attention_mask) or (a_attention, mask): the reading in
        # which the case has more of its tensors wins.
        prefixes: dict[str, None] = {}
        for name in names:
            readings = [name.removesuffix(t) for t in tensors if f"_{name}".endswith(f"_{t}")]
            if readings:
                prefixes[max(readings, key=lambda p: sum(p + t in names for t in tensors))] = None
        if not prefixes:
            raise StepError(
                f"{self.path} has no array for the graph's tensors ({', '.join(tensors)}); it "
                f"holds {', '.join(list(names)[:4])}. Name its arrays <case>_<tensor>."
            )
        complete = [p for p in prefixes if all(p + t in names for t in tensors)]
        for prefix in prefixes.keys() - set(complete):
            missing = [prefix + t for t in tensors if prefix + t not in names]
            # `a_extra_logits` in every case is a tensor that the graph lacks, not a broken case.
            tails = [prefix.removeprefix(p) for p in complete if prefix.startswith(p)]
            if not any(all(p + tail in prefixes for p in complete) for tail in tails):
                raise StepError(
                    f"{self.path}: case {prefix[:-1] or ONLY_CASE!r} lacks {', '.join(missing)}. "
                    "Record every input and output of the graph for every case."
                )
        cases = {prefix[:-1] if prefix else ONLY_CASE: prefix for prefix in complete}
        if len(cases) != len(complete):
            raise StepError(f"{self.path} mixes bare names with a case {ONLY_CASE!r}. Rename it.")
        return cases

    def _unmatched_tensors(self) -> list[str]:
        prefixes = set(self._prefixes.values())
        used = {prefix + tensor for prefix in prefixes for tensor in self._stored.values()}
        unmatched = set()
        for name in self._arrays.names:
            if name not in used:
                cuts = [i + 1 for i, c in enumerate(name) if c == "_" and name[: i + 1] in prefixes]
                unmatched.add(name[max(cuts, default=0) :])
        return sorted(unmatched)
