"""Runs on a lab host, sent as text over ssh. It may import only the standard library.

Requests and replies are lines of ASCII JSON, so no user's text meets a shell. When the client
falls silent or goes away, the step is stopped.

    <dir>/blobs/<sha256>    files received      <dir>/kit/<sha256>/   our code, unpacked
    <dir>/work/<client>/    the step's folder   <dir>/transit/<run>/  files under way
"""

from __future__ import annotations

import hashlib
import importlib.util
import json
import os
import queue
import shlex
import shutil
import subprocess
import sys
import threading
import time
import uuid
import zipfile
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import IO, Any

MARK = "edgeproof-agent:"
SILENCE_S = 60
_LAID = ".inputs.json"
_speaking = threading.Lock()


def _tell(**message: Any) -> None:
    with _speaking:
        print(MARK + json.dumps(message), flush=True)


def _sha256(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as stream:
        for block in iter(lambda: stream.read(1 << 18), b""):
            digest.update(block)
    return digest.hexdigest()


def pip_command(packages: list[str]) -> str:
    """It keeps a numpy 1, which AMD's onnxruntime needs."""
    from importlib import metadata

    old = [d.version for d in metadata.distributions(name="numpy") if d.version.startswith("1.")]
    words = [sys.executable, "-m", "pip", "install", *packages, *(f"numpy=={v}" for v in old[:1])]
    return subprocess.list2cmdline(words) if os.name == "nt" else shlex.join(words)


def _relay(stream: IO[bytes], name: str) -> None:
    for line in stream:
        _tell(stream=name, text=line.decode(errors="replace").rstrip("\r\n"))


class Agent:
    def __init__(self) -> None:
        self.heard = time.monotonic()
        self.step: subprocess.Popen[bytes] | None = None
        self.transit: Path | None = None
        self._held = ExitStack()

    def open(self, folder: str, blobs: list[str], modules: list[str]) -> dict[str, Any]:
        """Say which blobs are missing. Only a hash proves a copy, so each is read again."""
        if sys.version_info < (3, 11):  # noqa: UP036 - this is the host's Python
            raise RuntimeError(f"its Python is {sys.version.split()[0]}; give one of 3.11 or later")
        for module in modules:
            if not importlib.util.find_spec(module):
                install = pip_command([module.replace("_", "-")])
                raise RuntimeError(f"{module} is not installed there; run `{install}` on it")
        self.folder = Path.home() / Path(folder).expanduser()
        self.blobs = self.folder / "blobs"
        self.transit = self.folder / "transit" / uuid.uuid4().hex
        self.blobs.mkdir(parents=True, exist_ok=True)
        self.transit.mkdir(parents=True)
        for other in self.transit.parent.iterdir():
            with suppress(OSError):  # a living agent touches its own
                if time.time() - other.stat().st_mtime > 10 * SILENCE_S:
                    shutil.rmtree(other)
        held = [name for name in blobs if (self.blobs / name).is_file()]
        intact = {name for name in held if _sha256(self.blobs / name) == name}
        return {
            "missing": [name for name in blobs if name not in intact],
            "transit": "/" + self.transit.resolve().as_posix().lstrip("/"),  # /C:/... on Windows
        }

    def accept(self, blobs: list[str]) -> None:
        assert self.transit
        for name in blobs:
            arrived = self.transit / name
            if not arrived.is_file() or _sha256(arrived) != name:
                raise RuntimeError("an upload arrived cut or changed, and was discarded")
            os.replace(arrived, self.blobs / name)

    def run(self, code: str, client: str, files: dict[str, str], argv: list[str]) -> dict[str, Any]:
        kit, self.work = self._unpacked(code), self.folder / "work" / client
        sys.path.insert(0, str(kit / "lib"))
        self._held.enter_context(
            importlib.import_module("edgeproof.storage.files").exclusive(self.work)
        )
        self._lay_out(files)
        before = self._products(files)
        self.step = subprocess.Popen(
            [sys.executable, str(kit / "scripts" / argv[0]), *argv[1:]],
            cwd=self.work,
            # Advice comes back in Make's words, and is put into the user's as it is relayed.
            env={**os.environ, "PYTHONUTF8": "1", "EDGEPROOF_TYPED": "make"},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
        )
        assert self.step.stdout and self.step.stderr
        output = threading.Thread(target=_relay, args=(self.step.stdout, "out"), daemon=True)
        output.start()
        _relay(self.step.stderr, "err")
        output.join()
        after = self._products(files)
        return {
            "exit": self.step.wait(),
            "files": {name: _sha256(self.work / name) for name in after},
            "written": [name for name in after if after[name] != before.get(name)],
            "removed": [name for name in before if name not in after],
        }

    def pack(self, names: list[str]) -> None:
        assert self.transit
        with zipfile.ZipFile(self.transit / "results.zip", "w", strict_timestamps=False) as archive:
            for name in names:
                archive.write(self.work / name, name)

    def _unpacked(self, code: str) -> Path:
        assert self.transit
        kit = self.folder / "kit" / code[:16]
        if not kit.is_dir():
            shutil.unpack_archive(self.blobs / code, self.transit / "kit", "zip")
            kit.parent.mkdir(exist_ok=True)
            shutil.move(str(self.transit / "kit"), kit)
        return kit

    def _lay_out(self, files: dict[str, str]) -> None:
        """Exactly these inputs: one left by an earlier step could be read by mistake."""
        self.work.mkdir(parents=True, exist_ok=True)
        laid = self.work / _LAID
        earlier: set[str] = set()
        with suppress(OSError, ValueError, TypeError):
            earlier = {name for name in json.loads(laid.read_bytes()) if isinstance(name, str)}
        for name in earlier - set(files):
            (self.work / name).unlink(missing_ok=True)
        laid.with_suffix(".new").write_text(json.dumps(list(files)), encoding="ascii")
        os.replace(laid.with_suffix(".new"), laid)
        for name, blob in files.items():
            target = self.work / name
            target.parent.mkdir(parents=True, exist_ok=True)
            target.unlink(missing_ok=True)
            # ONNX refuses weight files with several hard links, so only the rest are linked.
            linkable = target.suffix in (".tflite", ".litertlm", ".safetensors", ".onnx", ".npz")
            try:
                (os.link if linkable else shutil.copyfile)(self.blobs / blob, target)
            except OSError:  # a file system without links
                shutil.copyfile(self.blobs / blob, target)

    def _products(self, inputs: dict[str, str]) -> dict[str, tuple[int, int]]:
        found = {path.relative_to(self.work).as_posix(): path for path in self.work.rglob("[!.]*")}
        stats = {name: path.stat() for name, path in found.items() if path.is_file()}
        return {name: (s.st_mtime_ns, s.st_ino) for name, s in stats.items() if name not in inputs}

    def stop(self) -> None:
        if self.step and self.step.poll() is None:
            self.step.terminate()
            try:
                self.step.wait(1.5)
            except subprocess.TimeoutExpired:
                self.step.kill()
        if self.transit:
            shutil.rmtree(self.transit, ignore_errors=True)
        os._exit(0)


def main() -> None:
    agent = Agent()
    requests: queue.SimpleQueue[dict[str, Any]] = queue.SimpleQueue()

    def listen() -> None:
        for line in sys.stdin:
            agent.heard = time.monotonic()
            with suppress(OSError):
                os.utime(agent.transit) if agent.transit else None
            if line.strip():  # an empty line is the client's heartbeat
                requests.put(json.loads(line))
        agent.heard = -SILENCE_S

    def serve() -> None:
        while True:
            request = requests.get()
            try:
                _tell(reply=getattr(agent, request["action"])(**request["arguments"]))
            except Exception as error:
                _tell(error=str(error))

    for task in (listen, serve):
        threading.Thread(target=task, daemon=True).start()
    while time.monotonic() - agent.heard < SILENCE_S:
        time.sleep(0.02)
    agent.stop()


if __name__ == "__main__":
    main()
