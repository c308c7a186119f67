"""Open named arrays in each format in which users have references."""

import re
import zipfile
from collections.abc import Collection, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import numpy as np

from edgeproof.backends.onnx.values import TestData
from edgeproof.errors import StepError
from edgeproof.storage import safetensors
from edgeproof.storage.arrays import MAX_ARRAY_BYTES, ArrayFile, NamedArrays
from edgeproof.storage.files import existing_file

_WHAT_IS_READ = (
    "A reference is an .npz or a .safetensors file of <case>_<tensor> arrays, or a folder of "
    "ONNX's test_data_set_N folders. Pickles are never loaded: save the arrays with np.savez."
)
_TEST_FILE = re.compile(r"(input|output)_(\d{1,9})\.pb")


def files_of(path: Path) -> list[Path]:
    """The files that hold a reference's arrays."""
    if not path.is_dir():
        return [path]
    found = [*path.glob("*.pb"), *path.glob("test_data_set_*/*.pb")]
    if not (files := [file for file in found if _TEST_FILE.fullmatch(file.name)]):
        raise StepError(f"{path} holds no input_N.pb or output_N.pb. {_WHAT_IS_READ}")
    return sorted(files, key=lambda file: (len(file.parent.name), file))


def open_arrays(
    path: Path, inputs: Sequence[str], outputs: Sequence[str], sequences: Collection[str] = ()
) -> AbstractContextManager[NamedArrays]:
    """The names are the graph's, in its order, for files that go by position."""
    if path.is_dir():
        return nullcontext(
            TestData(path, files_of(path), {"input": inputs, "output": outputs}, sequences)
        )
    if existing_file(path).suffix.lower() == ".safetensors":
        return nullcontext(_Safetensors(path))
    if path.suffix.lower() == ".npz" or _holds_only_arrays(path):
        return ArrayFile(path)
    raise StepError(f"{path} is in no format that is read. {_WHAT_IS_READ}")


def _holds_only_arrays(path: Path) -> bool:
    """An .npz under another name. PyTorch's files are zips too."""
    try:
        with zipfile.ZipFile(path) as archive:
            return all(name.endswith(".npy") for name in archive.namelist())
    except (zipfile.BadZipFile, ValueError, NotImplementedError):
        return False


class _Safetensors:
    def __init__(self, path: Path) -> None:
        self.path, self._tensors = path, safetensors.read_header(path)

    @property
    def names(self) -> Collection[str]:
        return self._tensors.keys()

    def __getitem__(self, name: str) -> np.ndarray:
        stored = self._tensors[name]
        if stored.dtype not in safetensors.TYPES:
            raise StepError(f"{self.path}: {name!r} is {stored.dtype}. Store it as float32.")
        if stored.bytes > MAX_ARRAY_BYTES:
            raise StepError(
                f"{self.path}: {name!r} is over {MAX_ARRAY_BYTES >> 30} GiB. Record smaller cases."
            )
        return stored.read()

    def facts(self, name: str) -> dict[str, Any]:
        return {"widened_from": "bfloat16"} if self._tensors[name].dtype == "BF16" else {}
