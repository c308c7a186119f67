"""A real sshd on loopback, with a home folder and a torch-free Python of its own."""

import getpass
import os
import shlex
import shutil
import socket
import subprocess
import sysconfig
import time
import venv
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import pytest

RUNTIMES = ("numpy", "ai_edge_litert", "flatbuffers", "ml_dtypes", "onnxruntime")
_SFTP_SERVERS = ("/usr/lib/openssh/sftp-server", "/usr/libexec/sftp-server")


def bare_python(folder, packages=RUNTIMES):
    """An environment that has these of our packages and nothing else: no torch, no edgeproof."""
    venv.create(folder, symlinks=True)
    (target,) = Path(folder).glob("lib/python*/site-packages")
    for package in packages:
        for installed in Path(sysconfig.get_path("purelib")).glob(f"{package}*"):
            (target / installed.name).symlink_to(installed)
    return Path(folder, "bin", "python")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it did not happen in time"
        time.sleep(0.02)


@dataclass
class Lab:
    """Its ssh config names `mac`, `impostor` (a wrong host key) and `unplugged`."""

    config: Path
    home: Path
    python: Path
    sftp_hook: Path  # a shell script that, if it exists, serves sftp


def powershell_lab(folder, env=None):
    """A lab whose login shell is PowerShell, as on Windows."""
    found = shutil.which("pwsh", path=f"{os.environ.get('EDGEPROOF_TEST_TOOLS', '')}/bin")
    pwsh = found or shutil.which("pwsh") or pytest.skip("pwsh is not in EDGEPROOF_TEST_TOOLS")
    quiet = {"POWERSHELL_TELEMETRY_OPTOUT": "1", "POWERSHELL_UPDATECHECK": "Off"}
    return ssh_lab(folder, f"{pwsh} -NoProfile -c", {**quiet, **(env or {})})


@contextmanager
def ssh_lab(folder, shell="/bin/sh -c", env=None):
    sshd = shutil.which("sshd", path="/usr/sbin:/usr/local/sbin") or pytest.skip("no sshd here")
    if os.geteuid() == 0:
        Path("/run/sshd").mkdir(exist_ok=True)
    for key in ("host", "user", "other"):
        subprocess.run(["ssh-keygen", "-qt", "ed25519", "-N", "", "-f", folder / key], check=True)
    port, home, hook = free_port(), folder / "home", folder / "sftp_hook"
    home.mkdir()
    server = next(path for path in _SFTP_SERVERS if Path(path).exists())
    exports = "".join(f"export {name}={shlex.quote(v)}\n" for name, v in (env or {}).items())
    (folder / "login").write_text(
        f"{exports}cd {home}\n"
        f'[ "$SSH_ORIGINAL_COMMAND" = {server} ] || exec {shell} "$SSH_ORIGINAL_COMMAND"\n'
        f"[ -f {hook} ] && exec sh {hook} {server}\nexec {server}\n"
    )
    (folder / "sshd_config").write_text(
        f"ListenAddress 127.0.0.1:{port}\nHostKey {folder}/host\nPidFile none\n"
        f"AuthorizedKeysFile {folder}/user.pub\nStrictModes no\nUsePAM no\n"
        "PasswordAuthentication no\nKbdInteractiveAuthentication no\nPermitUserRC no\n"
        f"Subsystem sftp {server}\nSetEnv HOME={home}\nForceCommand sh {folder}/login\n"
    )
    for key in ("host", "other"):
        known = f"[127.0.0.1]:{port} {(folder / f'{key}.pub').read_text()}"
        (folder / f"known_{key}").write_text(known)
    (folder / "config").write_text(
        f"Host impostor\n UserKnownHostsFile {folder}/known_other\n"
        f"Host unplugged\n Port {free_port()}\n"
        f"Host *\n HostName 127.0.0.1\n Port {port}\n User {getpass.getuser()}\n"
        f" IdentityFile {folder}/user\n IdentitiesOnly yes\n IdentityAgent none\n"
        f" UserKnownHostsFile {folder}/known_host\n"
    )

    def listening():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    command = [sshd, "-D", "-E", folder / "sshd.log", "-f", folder / "sshd_config"]
    with subprocess.Popen(command) as daemon:
        try:
            wait_until(listening)
            yield Lab(folder / "config", home, bare_python(folder / "venv"), hook)
        finally:
            daemon.terminate()
