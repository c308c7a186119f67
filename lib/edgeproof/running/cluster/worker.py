"""What a Dask worker does for the check loop. It keeps no result: each goes back to the client.

Arguments and results are plain data, as workers may have another Python or NumPy.
"""

import io
import json
import os
import pickle
import shutil
import threading
import uuid
from pathlib import Path
from typing import Any

import numpy as np

from edgeproof import machine
from edgeproof.backends.options import RunOptions
from edgeproof.backends.registry import BACKENDS, read_graph
from edgeproof.errors import require
from edgeproof.running.identity import runtime_identity
from edgeproof.running.runner import Runner, RunRefused
from edgeproof.running.workers import run_once
from edgeproof.storage import strict_json
from edgeproof.storage.arrays import Arrays
from edgeproof.storage.files import inside, sha256_file
from edgeproof.storage.temporary import sweep

FOLDER = (Path(__file__).parent / "../../../../../..").resolve()  # <FOLDER>/kit/<hash>/lib holds us
_IDLE_S = 300  # after which a graph is unloaded, as its client may have been killed


def pack(arrays: Arrays) -> dict[str, bytes]:
    packed = {name: io.BytesIO() for name in arrays}
    for name, stream in packed.items():
        np.save(stream, arrays[name], allow_pickle=False)
    return {name: stream.getvalue() for name, stream in packed.items()}


def unpack(packed: dict[str, bytes]) -> Arrays:
    return {name: np.load(io.BytesIO(raw), allow_pickle=False) for name, raw in packed.items()}


def call(request: bytes) -> dict[str, Any]:
    """Run the function of this module that the client names."""
    digest, version, name, *arguments = pickle.loads(request)
    try:
        if digest not in __file__:
            raise OSError("a client with another version of edgeproof has taken it over")
        if version != (ours := machine.package_version("distributed")):
            raise OSError(f"it has distributed {ours}, and the client {version}. Install one")
        return globals()[name](*arguments)
    except Exception as error:
        return {"error": str(error).rstrip("."), "worker": _address() if name == "run" else ""}


def _address() -> str:
    return require("distributed", "cluster").get_worker().address


def hello(backend: str, options: dict[str, Any]) -> dict[str, Any]:
    return {"identity": runtime_identity(BACKENDS[backend], RunOptions(**options))}


def unlike(*identities: dict[str, Any]) -> str:
    return f"are unlike ({' against '.join(map(json.dumps, identities))})"


def _file(name: str) -> Path:
    return inside(FOLDER / "graphs", name, Path("the client"))


def holds(name: str, sha256: str) -> dict[str, bool]:
    return {"holds": _file(name).is_file() and sha256_file(_file(name)) == sha256}


def _upload(token: str) -> Path:
    """With no owner in its name, as that is the client: one that was cut goes after a day."""
    return _file(f".{token[:12]}.partial")


def append(token: str, chunk: bytes) -> dict[str, Any]:
    partial = _upload(token)
    partial.parent.mkdir(parents=True, exist_ok=True)
    sweep(partial.parent)
    with partial.open("ab") as stream:
        return {"bytes": stream.write(chunk)}


def accept(token: str, name: str, sha256: str) -> dict[str, Any]:
    partial = _upload(token)
    if sha256_file(partial) != sha256:
        partial.unlink()
        raise OSError(f"{name} arrived changed")
    _file(name).parent.mkdir(parents=True, exist_ok=True)
    os.replace(partial, _file(name))
    return {}


class _Loaded:
    def __init__(self, load: dict[str, Any]) -> None:
        self.log = FOLDER / "logs" / uuid.uuid4().hex / "runtime.log"
        graph = read_graph(_file(next(iter(load["files"]))), load["signature"])
        self.runner = Runner(graph, RunOptions(**load["options"]), self.log, load["time_limit_s"])
        self.facts: dict[str, Any] = {}
        self.timer = threading.Timer(_IDLE_S, unload, [load["token"], load["copy"]])


_loaded: dict[str, _Loaded] = {}
_running = threading.Lock()  # a worker may have several threads


def run(load: dict[str, Any], feed: dict[str, bytes]) -> dict[str, Any]:
    token, reply = load["token"], {"worker": _address()}
    with _running:
        if token not in _loaded:
            if (ours := hello(load["backend"], load["options"])["identity"]) != load["identity"]:
                raise OSError(f"it and the others {unlike(ours, load['identity'])}")
            if lacks := [name for name, h in load["files"].items() if not holds(name, h)["holds"]]:
                return {**reply, "lacks": lacks}
            _loaded[token] = _Loaded(load)
        loaded = _loaded[token]
        loaded.timer.cancel()
        try:
            result = run_once(loaded.runner, unpack(feed), loaded.facts)
        finally:
            loaded.timer = threading.Timer(_IDLE_S, unload, [token, load["copy"]])
            loaded.timer.daemon = True
            loaded.timer.start()
    if isinstance(result, RunRefused):
        return {**reply, "refused": str(result)}
    return {
        **reply,
        "outputs": pack(result.outputs),
        "seconds": [result.seconds, result.seconds_with_copies],
        "facts": strict_json.plain(loaded.facts),
        "log": loaded.log.read_bytes(),
    }


def unload(token: str, copy: str = "") -> dict[str, Any]:
    """`copy` is the folder of a graph that will not be needed again."""
    facts = {}
    if loaded := _loaded.pop(token, None):
        loaded.timer.cancel()
        with _running, loaded.runner:
            facts = strict_json.plain(loaded.runner.finish())
        shutil.rmtree(loaded.log.parent, ignore_errors=True)
    if copy:
        shutil.rmtree(_file(copy), ignore_errors=True)
    return {"facts": facts}
