"""A conversation with the agent on one host, over the system's ssh and sftp."""

import json
import re
import shlex
import shutil
import subprocess
import tempfile
import threading
from argparse import Namespace
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from edgeproof.errors import StepError
from edgeproof.storage.files import existing_file
from flows.hosts import agent

_OPTIONS = ("BatchMode=yes", "ConnectTimeout=15", "ServerAliveInterval=10")
_HEARTBEAT_S = 5
_REMEDIES = {
    "Host key verification failed": "Check its host key by running `ssh {name}` yourself once.",
    "Permission denied": "Give ssh a key for it that needs no password prompt.",
}


@dataclass(frozen=True)
class Host:
    name: str  # as given to ssh
    python: str
    folder: str  # relative to the home folder there, unless absolute
    ssh_config: Path | None = None
    setup: str | None = None  # a command for its login shell, which runs before the interpreter

    @classmethod
    def from_flags(cls, flags: Namespace) -> "Host":
        return cls(flags.host, flags.python, flags.dir, flags.ssh_config, flags.setup)

    def __post_init__(self) -> None:
        if not re.fullmatch(r"\w[\w.@+-]*", self.name):
            raise StepError(
                f"{self.name!r} is not a plain host name or user@host. Put ports and addresses "
                "under a Host entry of your ssh config, and give that entry's name."
            )

    def command(self, program: str, *options: str) -> list[str]:
        if not shutil.which(program):
            raise StepError(f"{program} is not on the PATH. Install the OpenSSH client.")
        config = ["-F", str(existing_file(self.ssh_config))] if self.ssh_config else []
        settings = [word for option in _OPTIONS for word in ("-o", option)]
        return [program, *config, *settings, *options, "--", self.name]

    def failure(self, what: str, output: bytes) -> StepError:
        text = output.decode(errors="replace")
        lines = [line.strip() for line in text.splitlines() if line.strip()]
        remedy = "Check `ssh {name}` with its Python's path and set-up, then run it again to go on."
        remedy = next((fix for sign, fix in _REMEDIES.items() if sign in text), remedy)
        said = " ".join(lines[-2:])[-300:].rstrip(".") or "no message"
        return StepError(f"the host {self.name}: {what} ({said}). {remedy.format(name=self.name)}")


def quoted_python(python: str, shell: str) -> str:
    """The interpreter's path as a command. `shell` is what `echo %OS% $ShellId` printed."""
    if "PowerShell" in shell:
        return "& '" + re.sub("(['\u2018\u2019])", r"\1\1", python) + "'"
    if "Windows_NT" in shell:
        return f'"{python}"'
    return "~/" + shlex.quote(python[2:]) if python.startswith("~/") else shlex.quote(python)


def after_setup(setup: str | None, command: str, shell: str) -> str:
    """`command` runs only if `setup` succeeds, which must not read the input meant for it."""
    if not setup:
        return command
    if "PowerShell" in shell:  # 5.1, which Windows ships, has no &&
        return f"{setup}; if ($?) {{ {command} }} else {{ exit 1 }}"
    return (
        f"{setup} && {command}"
        if "Windows_NT" in shell
        else f"{{ {setup}\n}} </dev/null && {command}"
    )


def _agent_command(host: Host) -> str:
    start = '-c "exec(input())"'  # these words mean the same to sh, cmd and PowerShell
    if not host.setup and re.fullmatch(r"[\w~./:\\+-]+", host.python, re.ASCII):
        return f"{host.python} {start}"
    asked = subprocess.run(
        [*host.command("ssh", "-T"), "echo %OS% $ShellId"],
        stdin=subprocess.DEVNULL,
        capture_output=True,
    )
    if asked.returncode:
        raise host.failure("ssh failed", asked.stderr)
    shell = asked.stdout.decode(errors="replace")
    return after_setup(host.setup, f"{quoted_python(host.python, shell)} {start}", shell)


def _sftp_word(text: object) -> str:
    if "\n" in str(text):
        raise StepError(f"sftp cannot take the line break in {text!r}. Rename it.")
    return '"' + str(text).replace("\\", "\\\\").replace('"', '\\"') + '"'


class Connection:
    def __init__(self, host: Host, on_line: Callable[[str, str], None]) -> None:
        self._host, self._on_line = host, on_line
        command = [*host.command("ssh", "-T"), _agent_command(host)]
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115 - closed in close()
        self._ssh = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=self._errors
        )
        self._writing, self._closed = threading.Lock(), threading.Event()
        self._send(f"exec({Path(agent.__file__).read_text(encoding='utf-8')!a})")
        threading.Thread(target=self._heartbeat, daemon=True).start()

    def ask(self, action: str, **arguments: Any) -> Any:
        """Exit codes mislead over ssh; a reply is the only sign that something was done."""
        self._send(json.dumps({"action": action, "arguments": arguments}))
        assert self._ssh.stdout
        for line in self._ssh.stdout:
            _, marked, text = line.decode(errors="replace").partition(agent.MARK)
            if not marked or not line.endswith(b"\n"):  # a login banner, or a line that was cut
                continue
            message = json.loads(text)
            if "stream" in message:
                self._on_line(message["stream"], message["text"])
            elif "error" in message:
                raise StepError(f"the host {self._host.name}: {message['error']}. Then try again.")
            else:
                return message["reply"]
        self._ssh.wait()
        self._errors.seek(0)
        what = "no Python answered over ssh" if action == "open" else "the connection was lost"
        raise self._host.failure(what, self._errors.read())

    def put(self, folder: str, files: Iterable[tuple[Path, str]]) -> None:
        commands = [f"put {_sftp_word(path.resolve().as_posix())} {name}" for path, name in files]
        self._sftp("the upload was cut", folder, commands)

    def get(self, folder: str, name: str, target: Path) -> None:
        self._sftp("the download was cut", folder, [f"get {name} {_sftp_word(target.as_posix())}"])

    def _sftp(self, what: str, folder: str, commands: list[str]) -> None:
        batch = "\n".join([f"cd {_sftp_word(folder)}", *commands, ""]).encode()
        done = subprocess.run(
            self._host.command("sftp", "-b", "-"), input=batch, capture_output=True
        )
        if done.returncode:
            raise self._host.failure(what, done.stderr)

    def _send(self, line: str) -> None:
        assert self._ssh.stdin
        with self._writing, suppress(OSError, ValueError):  # `ask` reports a dead connection
            self._ssh.stdin.write(line.encode("ascii") + b"\n")
            self._ssh.stdin.flush()

    def _heartbeat(self) -> None:
        while not self._closed.wait(_HEARTBEAT_S):
            self._send("")

    def close(self) -> None:
        self._closed.set()
        assert self._ssh.stdin and self._ssh.stdout
        with suppress(OSError, subprocess.TimeoutExpired):
            self._ssh.stdin.close()  # the agent stops the step when its input ends
            self._ssh.wait(3)
        self._ssh.kill()
        self._ssh.wait()
        self._ssh.stdout.close()
        self._errors.close()
