"""The frame around every step: one lock, one verdict, one report, one summary."""

import errno
import time
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from types import TracebackType
from typing import Any, TypeVar, cast

from edgeproof import machine
from edgeproof.advice import how_to_give_flags, in_the_users_words
from edgeproof.console import for_programs, leave_exit_code, say
from edgeproof.errors import GateFailure, Incomplete, StepError, first_line
from edgeproof.steps import summary, unreal
from edgeproof.steps.findings import AGREEING, SELF_ADVISING, Finding
from edgeproof.steps.gates import Check, Control
from edgeproof.steps.report import EXIT_CODES, SCHEMA, CaseCount, verdict_of
from edgeproof.steps.signals import Stop
from edgeproof.storage import strict_json
from edgeproof.storage.files import HashedFile, discard, exclusive, existing_file, relative
from edgeproof.storage.keys import code_key, content_key
from edgeproof.storage.temporary import sweep, temporary_folder

T = TypeVar("T")
AnyStep = TypeVar("AnyStep", bound="Step")
_MOST_CASES_INDENTED = 1000  # indenting takes five times as long, and nobody reads so many
_USERS_FILES = (".onnx", ".tflite", ".litertlm", ".npz", ".safetensors", ".data", ".jsonl")


class Step:
    """Collects a step's evidence, and on leaving the block writes its report, whatever happened.

    The verdict is derived, never set. No exception escapes: read `exit_code` afterwards.
    Paths in the report's block are relative to the report's own folder.
    """

    def __init__(self, name: str, report: Path | None, root: Path = Path()) -> None:
        self.name = name
        self.title = name  # what the summary calls it
        self.word_on_pass = "pass"  # with which the summary's last line then starts
        self.report = report  # None for a step that must write nothing
        self.root = root
        self.key: str | None = None
        self.stores: list[str] = []  # the keys of all stored results that it used
        self.subject: dict[str, Any] = {}  # model, precision and the like: what was judged
        self.env: dict[str, Any] = {}  # overrides, where the work ran elsewhere or in a child
        self.fields: dict[str, Any] = {}  # the report's top-level keys
        self.closing_fields: Callable[[Step], dict[str, Any]] = lambda _: {}
        self.checks: list[Check] = []
        self.controls: list[Control] = []
        self.placement: dict[str, Any] | None = None
        self.count: CaseCount | None = None
        self.notes: list[str] = []  # what a pass leaves open
        self.unchecked: list[str] = []  # parts of the graph, which the verdict must name
        self.finding: Finding | None = None  # on a graph's numbers, in a word and in a sentence
        self.conclusion = ""
        self.message_on_pass = ""
        self.next_on_failure = ""
        self.advice = ""  # told whatever the verdict
        self.told: list[str] = []  # a flow's own lines of the summary
        self.report_when_incomplete = True
        self.verdict = "incomplete"
        self.message = ""
        self.traceback: str | None = None
        self._inputs: dict[Path, HashedFile] = {}
        self._outputs: dict[Path, HashedFile] = {}
        self._cleanup, self._stop = ExitStack(), Stop()
        self._shared: dict[object, object] = {}
        self._entry_error: BaseException | None = None

    @property
    def exit_code(self) -> int:
        return EXIT_CODES[self.verdict]

    @property
    def opening(self) -> str:
        """One sentence on the graph, if the step judged one."""
        if not self.conclusion or self.verdict not in ("pass", "fail"):
            return ""
        if self.verdict == "fail" and self.finding in AGREEING:
            return f"No pass, although the outputs that were compared agree: {self.message}."
        if self.finding is Finding.BUG and self.next_on_failure:
            return f"{self.conclusion}; next: {self.next_on_failure}"
        unchecked = f"; not checked: {', '.join(self.unchecked)}" if self.unchecked else ""
        return f"{self.conclusion}{unchecked}."

    def log(self, name: str | None = None) -> Path:
        return self.root / "logs" / (name or f"{self.name}.log")

    def input(self, path: Path, remedy: str = "Check the path.") -> HashedFile:
        """Hash a file before it is read. If it changes before the end, the step is an error."""
        if self._entry_error:
            raise self._entry_error
        if path not in self._inputs:
            self._inputs[path] = HashedFile.of(existing_file(path, remedy))
        return self._inputs[path]

    def output(self, path: Path) -> HashedFile:
        if not ((known := self._outputs.get(path)) and known.is_untouched()):
            self._outputs[path] = HashedFile.of(path)
        return self._outputs[path]

    def cached(
        self, key: str, build: Callable[[], tuple[Iterable[Path], Any]], quietly: bool = False
    ) -> Any:
        """Call `build` for (files written, facts), unless this key's files are still intact.

        Returns the facts as JSON holds them. Keep verdicts out of them: judge afresh each time.
        `key` must cover the names of the outputs too, if the caller can choose them. Our own code
        is covered here. A part of the step's work is done `quietly`: it does not give the key.
        """
        if self._entry_error:
            raise self._entry_error
        whole_key = content_key(work=key, code=code_key())
        stamp = self.root / "cache" / "steps" / f"{self.name}-{key[:32]}.json"
        with suppress(StepError, OSError, LookupError, TypeError):
            made = strict_json.read_cached(stamp)
            names = made["files"] if made["key"] == whole_key else ()
            found = [HashedFile.of(self.root / name) for name in names]
            if made["key"] == whole_key and [f.sha256 for f in found] == list(
                made["files"].values()
            ):
                facts = made["facts"]
                self._outputs.update({file.path: file for file in found})
                if not quietly:
                    self.key = whole_key
                    say(f"{self.name}: reusing the stored work whose inputs are unchanged")
                return facts
        paths, facts = build()
        self.key = self.key if quietly else whole_key
        self.confirm_inputs()
        files = {relative(path, self.root): self.output(path).sha256 for path in paths}
        strict_json.write_cached(stamp, {"key": whole_key, "files": files, "facts": facts})
        return strict_json.plain(facts)

    def hold(self, resource: AbstractContextManager[T]) -> T:
        """Keep a lock, a file or a child process open until the step ends."""
        return self._cleanup.enter_context(resource)

    def shared(self, kind: Callable[[], AbstractContextManager[T]]) -> T:
        """The step's one resource of that kind, which it holds from the first call on."""
        if kind not in self._shared:
            self._shared[kind] = self.hold(kind())
        return cast(T, self._shared[kind])

    def scratch(self) -> Path:
        """A new folder that lasts until the step ends. In cache/, as /tmp may be in memory."""
        return self.hold(temporary_folder(self.root / "cache"))

    def print_summary(self, *keys: str) -> None:
        """One line of JSON for programs: the verdict, the report's path and some of its keys."""
        told = {key: self.fields[key] for key in keys if key in self.fields}
        self.print_json({"verdict": self.verdict, "report": self.report, **told})

    def print_json(self, value: Any) -> None:
        if not for_programs(strict_json.encode(value, indent=None).decode()):
            self.verdict = "error" if self.verdict == "pass" else self.verdict

    def block(self, folder: Path | None = None) -> dict[str, Any]:
        """The part of a report that is the same for every step, for a report in `folder`."""
        base = folder or (self.report.parent if self.report else self.root)
        env = machine.environment()
        packages = {**env["packages"], **self.env.get("packages", {})}
        return {
            "schema": SCHEMA,
            "step": self.name,
            "verdict": self.verdict,
            "message": in_the_users_words(self.message),
            "finding": self.finding,
            "conclusion": in_the_users_words(self.opening),
            "key": self.key,
            "stores": self.stores,
            "subject": self.subject,
            "inputs": [file.describe(base) for file in self._inputs.values()],
            "outputs": [file.describe(base) for file in self._outputs.values()],
            "env": {**env, **self.env, "packages": packages},
            "rows": asdict(self.count) if self.count else None,
            "checks": [check.describe() for check in self.checks],
            "placement": self.placement,
            "controls": [asdict(control) for control in self.controls],
            "notes": self.notes,
        }

    def document(self) -> dict[str, Any]:
        return {
            **self.measured({**self.fields, **self.closing_fields(self)}),
            "edgeproof": self.block(),
        }

    def measured(self, fields: dict[str, Any]) -> dict[str, Any]:
        """Those of the fields that this step's processor can show."""
        return dict(unreal.without_costs(fields)) if unreal.marks(self.env) else fields

    def __enter__(self: AnyStep) -> AnyStep:
        self._started = time.monotonic()
        self._cleanup.enter_context(self._stop.listening())
        try:
            sweep()
            if self.report:
                _refuse_foreign_file(self.report)
                try:
                    self._cleanup.enter_context(exclusive(self.report))
                except (OSError, StepError):  # with no lock too, an old pass must not stand
                    self.set_aside(self.report)
                    raise
                self.set_aside(self.report)
        except (OSError, StepError, KeyboardInterrupt) as error:
            # The block cannot be skipped from here; its first use of the step raises this.
            self._entry_error, self.report = error, None
        return self

    @contextmanager
    def as_helper(self) -> Iterator["Step"]:
        """For work that is part of another step: it gives no verdict, and its errors escape."""
        with self._cleanup:
            yield self

    def set_aside(self, report: Path) -> None:
        """Take the old verdict away first, so that not even kill -9 can leave it standing."""
        discard(report, b'"edgeproof"')

    def __exit__(
        self, kind: type | None, error: BaseException | None, trace: TracebackType | None
    ) -> bool:
        with self._cleanup:
            try:
                if error := self._entry_error or error:
                    raise error
                self.confirm_inputs()
                self._stop.ended.set()
                if self._stop.asked:
                    raise KeyboardInterrupt
                self.verdict, self.message = self.judge()
            except BaseException as stop:
                self._stop.ended.set()
                self.verdict, self.message = self._explain(stop)
            self._write_report()
            self._summarize()
        return True

    def confirm_inputs(self) -> None:
        for file in self._inputs.values():
            if not file.unchanged():
                raise StepError(f"{file.path} changed while the step ran. Run it again.")

    def judge(self) -> tuple[str, str]:
        """The verdict and its reason, on the evidence so far."""
        verdict, reason = verdict_of(self.checks, self.controls, self.count)
        if verdict != "pass":
            return verdict, reason
        unchecked = f"; not checked: {', '.join(self.unchecked)}" if self.unchecked else ""
        where = f"; on {words}" if (words := unreal.in_words(self.env)) else ""
        return verdict, (self.message_on_pass or reason) + where + unchecked

    def _explain(self, stop: BaseException) -> tuple[str, str]:
        if self._stop.asked or isinstance(stop, KeyboardInterrupt):
            return "incomplete", "stopped by a signal. Run it again to go on."
        if isinstance(stop, Incomplete):
            return "incomplete", str(stop)
        self.traceback = "".join(traceback.format_exception(stop))
        if isinstance(stop, GateFailure):
            return "fail", str(stop)
        if isinstance(stop, StepError):
            return "error", str(stop)
        if isinstance(stop, OSError):
            return "error", _explain_os_error(stop)
        message = f"{type(stop).__name__}: {first_line(stop)}."
        log = self.log(f"{self.name}.traceback.log")
        with suppress(OSError):
            log.parent.mkdir(parents=True, exist_ok=True)
            log.write_text(self.traceback, encoding="utf-8", errors="backslashreplace")
            message += f" The details are in {log}."
        return "error", message

    def _write_report(self) -> None:
        if self.verdict == "incomplete" and not self.report_when_incomplete:
            self.report = None
        if self.report:
            is_long = self.count and self.count.done > _MOST_CASES_INDENTED
            try:
                strict_json.write(self.report, self.document(), indent=None if is_long else 2)
            except OSError as error:
                self.verdict, self.message, self.report = "error", _explain_os_error(error), None

    def _summarize(self) -> None:
        lines = self._findings() if self.verdict in ("pass", "fail") else []
        if self.advice:
            lines.append(f"  note: {self.advice}")
        if self.verdict != "pass" and (how := how_to_give_flags(f"{self.opening} {self.message}")):
            lines.append(f"  note: {how}")
        word = self.word_on_pass if self.verdict == "pass" else self.verdict
        where = f" [{self.report}, {time.monotonic() - self._started:.1f} s]" if self.report else ""
        for line in [*lines, f"{word}: {self.title}: {self.message}{where}"]:
            say(in_the_users_words(line))
        leave_exit_code(self.exit_code)

    def _findings(self) -> list[str]:
        told = summary.of_gates(self.checks, self.controls, bool(self.report))
        if self.count and self.count.skipped:
            told.append(f"skipped, not checked: {', '.join(self.count.skipped)}")
        told += self.told
        told += [f"note: {note}" for note in self.notes]
        if self.verdict == "fail" and self.next_on_failure and self.finding not in SELF_ADVISING:
            told.append(f"next: {self.next_on_failure}")
        return list(filter(None, [self.opening, *(f"  {line}" for line in told)]))


def _refuse_foreign_file(report: Path) -> None:
    """A mistyped --report must not cost the user a graph or a reference."""
    if report.suffix.lower() in _USERS_FILES:
        raise StepError(f"{report} is not a name for a report. Give a .json file.")


def _explain_os_error(error: OSError) -> str:
    full = error.errno in (errno.ENOSPC, errno.EDQUOT)
    remedy = "Free some space" if full else "Fix that"
    name = error.filename2 if full and error.filename2 else error.filename  # of a copy, its target
    cause = f"{name}: {error.strerror}" if name else first_line(error)
    return f"{cause}. {remedy}, then run it again."
