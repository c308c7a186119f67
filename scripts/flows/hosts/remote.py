"""Run one step on a host: send what it lacks, relay the progress, fetch what the step made."""

import platform
import posixpath
import re
import shutil
import zipfile
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from edgeproof.advice import in_the_users_words
from edgeproof.console import for_programs, say
from edgeproof.errors import StepError
from edgeproof.kit import pack_code
from edgeproof.steps.files import Files
from edgeproof.steps.report import EXIT_CODES, LOCATED
from edgeproof.steps.step import Step
from edgeproof.storage import strict_json
from edgeproof.storage.files import (
    HashedFile,
    atomic_path,
    inside,
    move_aside,
    relative,
    sha256_file,
)
from edgeproof.storage.keys import content_key
from edgeproof.storage.temporary import temporary_folder
from flows.hosts.mirror import Mirror
from flows.hosts.ssh import Connection, Host


@dataclass
class Job:
    """A step as the host will run it. Its paths in `argv` are already the host's."""

    mirror: Mirror
    argv: list[str]
    declared: Files = field(default_factory=Files)
    inputs: list[Path] = field(default_factory=list)
    modules: list[str] = field(default_factory=list)  # which the host's Python must have


class RemoteStep(Step):
    """Its verdict is the host's. It writes a report of its own only when the host failed."""

    relayed: tuple[str, str] | None = None

    def set_aside(self, report: Path) -> None:
        if report.exists():
            move_aside(report, sha256_file(report)[:12])

    def judge(self) -> tuple[str, str]:
        assert self.relayed
        self.report = None
        return self.relayed


def run_on(step: RemoteStep, host: Host, job: Job, scripts: Path) -> None:
    step.env["host"], step.report_when_incomplete = host.name, False
    files = {job.mirror.there(path): step.input(path) for path in job.inputs}
    verdicts: dict[str, str] = {}
    printed: list[bool] = []

    def on_line(stream: str, text: str) -> None:
        verdict, _, message = text.partition(": ")
        if stream == "out":
            printed.append(for_programs(text + "\n"))
        elif verdict in (*EXIT_CODES, LOCATED):  # kept for the last line
            step.word_on_pass = verdict
            reason = re.sub(r"^\w+: ", "", message)  # the step's title
            verdicts["pass" if verdict == LOCATED else verdict] = reason.rsplit(" [", 1)[0]
        else:
            say(in_the_users_words(text))

    temp = step.hold(temporary_folder())
    (temp / "code.zip").write_bytes(pack_code(scripts))
    code = HashedFile.of(temp / "code.zip")
    with closing(Connection(host, on_line)) as connection:
        transit = _upload(connection, host, [code, *files.values()], job.modules)
        result = connection.ask(
            "run",
            code=code.sha256,
            client=content_key(machine=platform.node(), folder=str(job.mirror.base))[:12],
            files={name: file.sha256 for name, file in files.items()},
            argv=job.argv,
        )
        step.confirm_inputs()
        _download(connection, transit, temp, job, files, result)

    # Python also exits with 1 on an uncaught error, which must not read as a failed graph.
    verdict = next((name for name in verdicts if EXIT_CODES[name] == result["exit"]), None)
    if verdict is None:
        raise StepError(
            f"on the host {host.name}, {job.argv[0]} ended with code {result['exit']} and no "
            "verdict. See the lines above, and `make doctor`."
        )
    verdict_here = "error" if verdict == "pass" and not all(printed) else verdict
    where = f" [{relative(step.report)}]" if step.report and step.report.exists() else ""
    step.relayed = verdict_here, f"on {host.name}: {verdicts[verdict]}{where}"


def _upload(link: Connection, host: Host, files: Sequence[HashedFile], modules: list[str]) -> str:
    by_hash = {file.sha256: file for file in files}
    opened = link.ask("open", folder=host.folder, blobs=list(by_hash), modules=modules)
    missing = [by_hash[name] for name in opened["missing"]]
    size = sum(file.bytes for file in missing) / 1e6
    say(f"{host.name}: sending {len(missing)} of {len(by_hash)} files ({size:.1f} MB)")
    # Each large file is accepted by itself, so that a later cut does not cost it.
    large = [[file] for file in missing if file.bytes > 64 << 20]
    for group in filter(None, [[file for file in missing if [file] not in large], *large]):
        link.put(opened["transit"], [(file.path, file.sha256) for file in group])
        link.ask("accept", blobs=[file.sha256 for file in group])
    return opened["transit"]


def _download(
    link: Connection,
    transit: str,
    temp: Path,
    job: Job,
    sent: dict[str, HashedFile],
    result: dict[str, Any],
) -> None:
    """Reports only if this run wrote them; cases and logs whenever ours differ, so that those of
    a run whose connection dropped come home too."""
    mirror = job.mirror
    for name in [*result["files"], *result["removed"]]:
        inside(temp, name, Path(mirror.host))

    def is_result(name: str) -> bool:
        return mirror.home(name).is_relative_to(mirror.base / "results")

    def is_wanted(name: str) -> bool:
        if is_result(name):
            return name in result["written"] and "earlier" not in name.split("/")
        home = mirror.home(name)
        return not home.is_file() or sha256_file(home) != result["files"][name]

    for name in filter(is_result, result["removed"]):
        if (home := mirror.home(name)).exists():
            move_aside(home, sha256_file(home)[:12])
    # Reports come last: no pass is here before the cases that it stands on.
    if not (wanted := sorted(filter(is_wanted, result["files"]), key=is_result)):
        return
    link.ask("pack", names=wanted)
    link.get(transit, "results.zip", temp / "results.zip")
    damaged = StepError(f"the results of {mirror.host} arrived damaged. Run it again.")
    try:
        with zipfile.ZipFile(temp / "results.zip") as archive:
            for name in wanted:
                with atomic_path(mirror.home(name)) as partial:
                    with archive.open(name) as source, partial.open("wb") as target:
                        shutil.copyfileobj(source, target)
                    if sha256_file(partial) != result["files"][name]:
                        raise damaged
                    if is_result(name) and name.endswith(".json"):
                        partial.write_bytes(_rehomed(partial, name, job, sent))
    except (zipfile.BadZipFile, KeyError):
        raise damaged from None


def _rehomed(path: Path, name: str, job: Job, sent: dict[str, HashedFile]) -> bytes:
    """A report with the host's name in it, and with paths that lead to the files here."""
    report, mirror = strict_json.read(path), job.mirror
    if not isinstance(report, dict) or "edgeproof" not in report:
        return path.read_bytes()

    def here(folder: str, there: str) -> Path:
        there = posixpath.normpath(posixpath.join(folder, there))
        return sent[there].path if there in sent else mirror.home(there)

    block = report["edgeproof"]
    block["env"]["host"] = mirror.host
    block["subject"] |= job.declared.subject
    for file in block["inputs"] + block["outputs"]:
        local = here(posixpath.dirname(name), file["path"])
        file["path"] = relative(local, mirror.home(name).parent)
    for key in job.declared.keys_from_root:
        if isinstance(report.get(key), str):
            report[key] = relative(here(mirror.there(mirror.root), report[key]), mirror.root)
    return strict_json.encode(report)
