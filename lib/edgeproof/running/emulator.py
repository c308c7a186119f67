"""An Arm CPU under QEMU. The runtime's real aarch64 build runs there, in the runner's child, and
all else stays native: an emulator is some forty times slower."""

import json
import os
import platform
import re
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

from edgeproof import machine
from edgeproof.backends.protocol import Backend
from edgeproof.console import say
from edgeproof.errors import StepError, missing_extra, nearest
from edgeproof.kit import LIBRARY
from edgeproof.storage import strict_json
from edgeproof.storage.files import exclusive
from edgeproof.storage.sealed import kept_folder

_INSTALLERS = ("micromamba", "mamba", "conda")
_QEMU = "qemu-execve-aarch64>=10"  # Debian 12's 7.2 crashes in these runtimes
_PYTHON = f"{sys.version_info[0]}.{sys.version_info[1]}"  # the two sides share their pickles
_PLATFORMS = ("manylinux_2_28_aarch64", "manylinux_2_27_aarch64", "manylinux2014_aarch64")
_ASK_CPU = "import json; from edgeproof import machine; print(json.dumps(machine.cpu()))"


def obstacle(folder: Path) -> str:
    """Why nothing can be emulated here; or nothing."""
    if (platform.system(), platform.machine()) != ("Linux", "x86_64"):
        return "Arm is emulated on Linux x86-64 only. Check there, or on an Arm host with MAC_HOST="
    if not (is_set_up(folder) or any(map(shutil.which, _INSTALLERS))):
        return "the emulator comes from conda-forge. Install micromamba, mamba or conda"
    return ""


def is_set_up(folder: Path) -> bool:
    return (folder / f"python{_PYTHON}" / "ready").is_file()


class Emulator:
    """It is set up as it is made, for that backend's runtime."""

    def __init__(self, folder: Path, cpu: str, backend: Backend) -> None:
        if cause := obstacle(folder):
            raise StepError(f"{cause}.")
        self._folder, self._cpu, self._arm = folder, cpu, folder / f"python{_PYTHON}"
        self._qemu = folder / "qemu" / "bin" / "qemu-execve-aarch64"
        versions = {name: machine.package_version(name) for name in backend.emulated_packages}
        self.runtime = backend.package
        self.version = versions[self.runtime]
        if not self.version:
            raise missing_extra(self.runtime, backend.name)
        self._site = self._arm / f"{self.runtime}-{self.version}-numpy-{versions['numpy']}"
        wheels = [f"{name}=={version}" if version else name for name, version in versions.items()]
        if not is_set_up(folder):
            with exclusive(folder):
                self._set_up()
        kept_folder(self._site, lambda empty: self._install(wheels, empty))

    def _set_up(self) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        if is_set_up(self._folder):  # by the run that held the lock
            return
        say(f"setting up the Arm emulator in {self._folder}, which takes about 1 GB")
        self._create(self._qemu.parents[1], "linux-64", _QEMU)
        arm = f"python={_PYTHON}", "sysroot_linux-aarch64=2.34", "libstdcxx"
        self._create(self._arm, "linux-aarch64", *arm)
        # Here, as it would take minutes under the emulator.
        library = self._arm / "lib" / f"python{_PYTHON}"
        subprocess.run([sys.executable, "-m", "compileall", "-qq", library], check=False)
        (self._arm / "ready").touch()

    def _install(self, wheels: list[str], target: Path) -> None:
        say(f"setting up {self.runtime} for Arm")
        where = [f"--target={target}", *(f"--platform={name}" for name in _PLATFORMS)]
        pip = [sys.executable, "-m", "pip", "install", "--only-binary=:all:", "--no-deps"]
        self._run([*pip, *where, *wheels], {})

    def _create(self, prefix: Path, system: str, *packages: str) -> None:
        shutil.rmtree(prefix, ignore_errors=True)
        installer = next(filter(None, map(shutil.which, _INSTALLERS)))
        channel = "--override-channels", "-c", "conda-forge"
        words = [installer, "create", "-q", "-y", "-p", str(prefix), *channel, *packages]
        self._run(words, {"CONDA_SUBDIR": system})

    def _run(self, words: list[str], env: dict[str, str]) -> None:
        with (log := self._folder / "setup.log").open("ab") as stream:
            done = subprocess.run(words, env=os.environ | env, stdout=stream, stderr=stream)
        if done.returncode:
            raise StepError(f"the emulator could not be set up. See {log}, and check the network.")

    def python(self, env: dict[str, str]) -> tuple[list[str], dict[str, str]]:
        """The command that starts Arm's Python, and its environment."""
        sysroot = self._arm / "aarch64-conda-linux-gnu" / "sysroot"
        words = [self._qemu, "-cpu", self._cpu, "-L", sysroot]
        words += ["-E", f"LD_LIBRARY_PATH={self._arm / 'lib'}", self._arm / "bin" / "python"]
        ours = {name: text for name, text in env.items() if not name.startswith("PYTHON")}
        ours.update(PYTHONPATH=str(self._site), PYTHONNOUSERSITE="1", PYTHONUTF8="1")
        ours["PYTHONDONTWRITEBYTECODE"] = "1"  # which would break the seal of its packages
        return list(map(str, words)), ours

    def cpu(self) -> dict[str, Any]:
        """As `machine.cpu` finds it there."""
        known = self._arm / f"{re.sub(r'[^a-z0-9]', '_', self._cpu)}.json"
        with suppress(StepError):
            return strict_json.read_cached(known)
        listed = subprocess.run([self._qemu, "-cpu", "help"], capture_output=True, text=True)
        names = re.findall(r"^\s+([\w.-]+)", listed.stdout, re.M)
        if self._cpu.partition(",")[0] not in names:
            raise StepError(
                f"QEMU has no CPU {self._cpu!r}.{nearest(self._cpu, names)} Give one such as "
                "cortex-a53, cortex-a76, neoverse-n1 or max."
            )
        words, env = self.python(dict(os.environ))
        code = f"import sys; sys.path.append({str(LIBRARY.parent)!r}); {_ASK_CPU}"
        asked = subprocess.run([*words, "-c", code], env=env, capture_output=True, text=True)
        if asked.returncode:
            said = "".join(asked.stderr.strip().splitlines()[-1:])
            raise StepError(f"{self._cpu} runs no 64-bit Python ({said}). Try cortex-a76.")
        strict_json.write_cached(known, cpu := json.loads(asked.stdout))
        return dict(cpu)
