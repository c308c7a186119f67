"""Run a step as a user would. What it prints goes to the log, and the user gets one line."""

import re
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

from edgeproof.console import say
from edgeproof.errors import GateFailure, Incomplete, StepError
from edgeproof.kit import SCRIPTS
from edgeproof.running.children import child_process
from edgeproof.steps.report import EXIT_CODES
from edgeproof.storage import strict_json
from edgeproof.storage.files import discard
from flows.qualify.place import Place

_HERE = Place()
_STILL_WORKING = re.compile(
    r"about \d+ s left$|^waiting for|^setting up|has changed, so|^note: .* is cached"
)


class Steps:
    def __init__(self, root: Path, log: Path) -> None:
        self._root, self.log = root, log
        log.parent.mkdir(parents=True, exist_ok=True)

    def exit_code(self, doing: str, script: str, *words: object, place: Place = _HERE) -> int:
        """With no words on what it is `doing`, nothing is shown."""
        command = [SCRIPTS / f"{script}.py", f"--root={self._root}", *words, *place.words]
        if place.host:
            command = [SCRIPTS / "run_remote.py", *place.host_words, "--", *command]
        pipes, started = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE}, time.monotonic()
        argv = [sys.executable, *map(str, command)]
        with child_process(argv, **pipes) as child, self.log.open("ab") as log:
            assert child.stderr
            for line in child.stderr:
                log.write(line)
                if _STILL_WORKING.search(text := line.decode(errors="replace").strip()):
                    say(f"  {text}")
            code = child.wait()
        if code == EXIT_CODES["incomplete"]:
            raise Incomplete(f"{script} was stopped. Run it again to go on.")
        if doing:
            outcome = ("done", "fails")[code] if code in (0, 1) else "error"
            say(f"{doing}: {outcome} ({time.monotonic() - started:.0f} s)")
        return code

    def run(
        self, doing: str, script: str, report: Path, *words: object, place: Place = _HERE
    ) -> dict[str, Any]:
        """Its report. An error ends the whole, as it says nothing of the graph."""
        discard(report := place.home_of(report, self._root), b'"edgeproof"')
        code = self.exit_code(doing, script, *words, place=place)
        document = strict_json.read(report, f"{script} ended with code {code}: see {self.log}.")
        if document["edgeproof"]["verdict"] == "error":
            raise StepError(document["edgeproof"]["message"])
        return dict(document)

    def must(self, doing: str, script: str, report: Path, *words: object) -> dict[str, Any]:
        document = self.run(doing, script, report, *words)
        if document["edgeproof"]["verdict"] != "pass":
            raise GateFailure(document["edgeproof"]["message"])
        return document
