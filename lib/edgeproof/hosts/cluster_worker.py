"""What a Dask worker does for the check loop. It keeps no row: results go back to the client.

Arguments and results are plain data, as workers may have another Python or NumPy.
"""

import io
import os
import platform
import shutil
import threading
from pathlib import Path
from typing import Any

import numpy as np

from edgeproof import machine
from edgeproof.graphs import read_graph
from edgeproof.running.runner import Runner, RunRefused, runtime_identity
from edgeproof.running.workers import run_once
from edgeproof.runtimes.options import RunOptions
from edgeproof.storage import strict_json
from edgeproof.storage.arrays import Arrays
from edgeproof.storage.files import inside, sha256_file

FOLDER = (Path(__file__).parent / "../../../../..").resolve()  # <FOLDER>/kit/<hash>/lib holds us
_IDLE_S = 300  # after which a graph is unloaded, as its client may have been killed


def pack(arrays: Arrays) -> dict[str, bytes]:
    packed = {name: io.BytesIO() for name in arrays}
    for name, stream in packed.items():
        np.save(stream, arrays[name], allow_pickle=False)
    return {name: stream.getvalue() for name, stream in packed.items()}


def unpack(packed: dict[str, bytes]) -> Arrays:
    return {name: np.load(io.BytesIO(raw), allow_pickle=False) for name, raw in packed.items()}


def hello(graph_format: str, options: dict[str, Any]) -> dict[str, Any]:
    return {
        "identity": runtime_identity(graph_format, RunOptions(**options)),
        "distributed": machine.package_version("distributed"),
        "disk": f"{platform.node()} {FOLDER}",
    }


def _file(name: str) -> Path:
    return inside(FOLDER / "graphs", name, Path("the client"))


def holds(name: str, sha256: str) -> bool:
    return _file(name).is_file() and sha256_file(_file(name)) == sha256


def append(token: str, offset: int, chunk: bytes) -> None:
    partial = _file(f"{token}.partial")
    partial.parent.mkdir(parents=True, exist_ok=True)
    with partial.open("r+b" if offset else "wb") as stream:  # a task may run twice
        stream.seek(offset)
        stream.write(chunk)


def accept(token: str, name: str, sha256: str) -> None:
    partial = _file(f"{token}.partial")
    if sha256_file(partial) != sha256:
        partial.unlink()
        raise OSError(f"{name} arrived changed")
    _file(name).parent.mkdir(parents=True, exist_ok=True)
    os.replace(partial, _file(name))


def remove(folder: str) -> None:
    shutil.rmtree(_file(folder), ignore_errors=True)


class _Loaded:
    def __init__(self, token: str, load: dict[str, Any]) -> None:
        self.log = FOLDER / "logs" / token / "runtime.log"
        graph = read_graph(_file(load["graph"]), load["signature"])
        self.runner = Runner(graph, RunOptions(**load["options"]), self.log, load["time_limit_s"])
        self.facts: dict[str, Any] = {}
        self.timer: threading.Timer | None = None


_loaded: dict[str, _Loaded] = {}


def run(token: str, load: dict[str, Any], feed: dict[str, bytes]) -> dict[str, Any]:
    """`facts` and `log` come with the first result after each load."""
    loaded = _loaded[token] = _loaded.get(token) or _Loaded(token, load)
    if loaded.timer:
        loaded.timer.cancel()
    first = not loaded.facts
    try:
        result = run_once(loaded.runner, unpack(feed), loaded.facts)
    finally:
        loaded.timer = threading.Timer(_IDLE_S, unload, [token])
        loaded.timer.daemon = True
        loaded.timer.start()
    if isinstance(result, RunRefused):
        return {"refused": str(result)}
    return {
        "outputs": pack(result.outputs),
        "seconds": [result.seconds, result.seconds_with_copies],
        "facts": strict_json.plain(loaded.facts) if first else {},
        "log": loaded.log.read_bytes() if first else b"",
    }


def unload(token: str) -> dict[str, Any]:
    if not (loaded := _loaded.pop(token, None)):
        return {}
    if loaded.timer:
        loaded.timer.cancel()
    with loaded.runner:
        facts = strict_json.plain(loaded.runner.finish())
    shutil.rmtree(loaded.log.parent, ignore_errors=True)
    return facts
