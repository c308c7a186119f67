"""Take a model through the steps that exist, variant by variant, and gather what they report."""

import re
import subprocess
import sys
from argparse import Namespace
from pathlib import Path
from typing import Any

from edgeproof import machine
from edgeproof.compare.gates import Check
from edgeproof.compare.precision import PRECISIONS
from edgeproof.console import chatter_to, say
from edgeproof.errors import GateFailure, Incomplete, StepError
from edgeproof.graphs import read_graph
from edgeproof.running.children import child_process
from edgeproof.running.cost import GOALS, measure_cost
from edgeproof.running.references import open_reference
from edgeproof.runtimes.options import RunOptions
from edgeproof.steps.report import EXIT_CODES
from edgeproof.steps.step import Step
from edgeproof.storage import strict_json
from edgeproof.storage.files import relative, write_bytes
from edgeproof.storage.keys import content_key
from flows.models import hub, litert_export, tasks, variants
from flows.models.fp16 import write_fp16
from flows.qualify import transcripts
from flows.qualify.folder import Folder

_SCRIPTS = Path(__file__).resolve().parents[2]
_NO_BUG = ("too_coarse", "no_gain", "no_recipe", "overflow")

Entry = dict[str, Any]


def qualify(step: Step, flags: Namespace, folder: Folder) -> None:
    (card := folder.model / "qualify.md").unlink(missing_ok=True)
    source = hub.resolve(flags.model, modules=True)
    step.subject = {"model": source.name}
    run = _Run(step, flags, folder, source)
    wanted = [name for name in PRECISIONS if name in ("fp32", *flags.variant)]
    entries: list[Entry] = step.fields.setdefault("variants", [])
    for precision in wanted:
        entries += run.decoder(precision) if run.task is tasks.CAUSAL else run.variant(precision)
        if any(entry["verdict"] != "pass" for entry in entries if entry["precision"] == "fp32"):
            break
    step.fields.update(task=run.task.name, runtime=folder.runtime, goal=flags.goal)

    def named(failed: list[Entry]) -> str:
        return "; ".join(f"{variants.label(entry)}: {entry['message']}" for entry in failed)

    unsound = [e for e in entries if e["precision"] == "fp32" and e["verdict"] != "pass"]
    buggy = [e for e in entries if e["verdict"] != "pass" and e["finding"] not in _NO_BUG]
    step.checks += [
        Check("fp32_graphs_that_fail", len(unsound), "==", 0, named(unsound)),
        Check("variants_with_a_bug", len(buggy), "==", 0, named(buggy)),
    ]
    step.notes += _what_does_not_pay(entries, flags.goal)
    step.told += variants.as_text(entries)
    write_bytes(card, variants.as_markdown(step.fields, step.notes).encode())
    bundled = [variants.label(entry) for entry in entries if entry["bundle"]]
    step.message_on_pass = f"bundled in {folder.own}: {', '.join(bundled)}"


def why_nothing_held(trials: list[Entry]) -> str:
    if any(trial["passed"] for trial in trials):
        return "no_gain"
    if not (ran := [trial["checks"] for trial in trials if "checks" in trial]):
        return "no_recipe"
    # Whether rounding explains the error shows in this gate, which a NaN keeps from being measured.
    sound = any(check["name"] == "excess" and check["passed"] for checks in ran for check in checks)
    return "too_coarse" if sound else "bug"


def _what_does_not_pay(entries: list[Entry], goal: str) -> list[str]:
    key, floats = GOALS[goal], {e["part"]: e for e in entries if e["precision"] == "fp32"}
    others = [e for e in entries if e["precision"] != "fp32"]
    better = [
        e
        for e in others
        if e["verdict"] == "pass" and (e[key] or 0) < (floats[e["part"]][key] or 0)
    ]
    return [f"No variant that passed beats fp32 in {goal}."] if others and not better else []


def _exit_code(*command: object) -> int:
    with child_process(list(map(str, command)), stdout=subprocess.DEVNULL) as child:
        return child.wait()


class _Run:
    def __init__(self, step: Step, flags: Namespace, folder: Folder, source: hub.Source) -> None:
        self._step, self._flags, self._folder, self._source = step, flags, folder, source
        self._options = RunOptions(flags.threads or machine.default_threads(4))
        self._threads = f"--threads={self._options.threads}"
        self._column = [f"--text-column={flags.text_column}"] if flags.text_column else []
        self.task = tasks.task_of(source)
        self._common = [f"--model={flags.model}", f"--runtime={folder.runtime}"]
        self._common += [f"--length={flags.length}"] if flags.length else []
        if self.task is not tasks.CAUSAL:
            inputs = [f"--inputs={flags.inputs}"] if flags.inputs else []
            self._exported = self._must(
                "export_model", folder.report("export"), *self._common, *inputs, *self._column
            )
            step.notes += self._exported["edgeproof"]["notes"]

    def _script(self, name: str, report: Path, *words: object) -> Entry:
        """Run a step as a user would, and read its report."""
        report.unlink(missing_ok=True)
        command = [sys.executable, _SCRIPTS / f"{name}.py", f"--root={self._flags.root}", *words]
        code = _exit_code(*command)
        if code == EXIT_CODES["incomplete"]:
            raise Incomplete(f"{name} was stopped. Run it again to go on.")
        return dict(
            strict_json.read(report, f"{name} ended with exit code {code}: see its output above.")
        )

    def _must(self, name: str, report: Path, *words: object) -> Entry:
        document = self._script(name, report, *words)
        block = document["edgeproof"]
        if block["verdict"] != "pass":
            raise (GateFailure if block["verdict"] == "fail" else StepError)(block["message"])
        return document

    def _entry(self, part: str, precision: str, document: Entry, graph: Path | None) -> Entry:
        block = document["edgeproof"]
        return {
            "part": part or None,
            "precision": precision,
            "verdict": block["verdict"],
            "finding": block["finding"],
            "message": block["conclusion"] or block["message"],
            "graph": graph and relative(self._step.input(graph).path, self._folder.model),
            "bundle": None,
            **dict.fromkeys(GOALS.values()),
            **variants.measures(document),
        }

    def variant(self, precision: str) -> list[Entry]:
        parts, folder = self._exported["parts"], self._folder
        entries = [self._checked(part, precision) for part in parts]
        # A part that did not pass ships in fp32, so the others are tried beside that.
        graphs = [
            folder.graph(e["part"] or "", precision if e["verdict"] == "pass" else "fp32")
            for e in entries
        ]
        if passed := [entry for entry in entries if entry["verdict"] == "pass"]:
            self._judge_transcripts(passed, graphs, precision)
        for part, entry in zip(parts, entries, strict=True):
            reference = f"--activations={folder.reference(part)}"
            self._bundle(
                entry,
                part,
                folder.graph(part, precision),
                folder.report(part, precision),
                reference,
            )
        return entries

    def _checked(self, part: str, precision: str) -> Entry:
        folder, recipe = self._folder, None
        source, path, reference = (
            folder.graph(part, "fp32"),
            folder.graph(part, precision),
            folder.reference(part),
        )
        say(f"\n{path.name}")
        if PRECISIONS[precision].quantizes:
            path.unlink(missing_ok=True)
            folder.report(part, precision).unlink(missing_ok=True)
            report = folder.report("quantize", part, precision)
            sets = (
                f"--search={folder.search(part)}",
                f"--held-out={reference}",
                f"--report={report}",
            )
            wishes = f"--precision={precision}", f"--goal={self._flags.goal}", self._threads
            found = self._script(
                "quantize_graph", report, f"--graph={source}", f"--output={path}", *sets, *wishes
            )
            if found["edgeproof"]["verdict"] != "pass":
                return self._unpublished(part, precision, found)
            recipe = found["recipe"] + (
                f", {n} in float" if (n := len(found["float_layers"])) else ""
            )
        elif precision == "fp16":
            ranged = [] if self._flags.fp16_on_cpu else [folder.search(part), reference]
            made_from = [self._step.input(file) for file in (*read_graph(source).files, *ranged)]
            key = content_key(source=made_from, name=str(path))
            kept = self._step.cached(key, lambda: self._halve(source, path, ranged))
            recipe = f"{len(kept)} nodes in fp32" if kept else None
        report = folder.report(part, precision)
        words = f"--graph={path}", f"--reference={reference}", f"--precision={precision}"
        more = [f"--report={report}", self._threads, *["--fp16-on-cpu"] * self._flags.fp16_on_cpu]
        document = self._script("check_graph", report, *words, *more)
        entry = self._entry(part, precision, document, path) | {"recipe": recipe}
        if entry["verdict"] != "error":
            graph = read_graph(path)
            cases = open_reference(self._step, reference, graph)
            entry |= measure_cost(graph, cases, self._options, self._step.log("cost.runtime.log"))
        return entry

    def _unpublished(self, part: str, precision: str, search: Entry) -> Entry:
        """With the cost of the choice that failed, or else of the most exact recipe."""
        entry = self._entry(part, precision, search, None)
        tried = [trial for trial in search.get("trials", ()) if not trial["float_layers"]]
        shown = search if "recipe" in search else next(reversed(tried), {})
        if entry["verdict"] == "fail" and "recipe" not in search:
            entry["finding"] = why_nothing_held(search.get("trials", []))
        return entry | {key: shown.get(key) for key in ("recipe", *GOALS.values())}

    def _halve(self, source: Path, path: Path, ranged: list[Path]) -> tuple[list[Path], list[str]]:
        """Also returns the nodes that stay in fp32."""
        if self._folder.runtime == "litert":
            with chatter_to(self._step.log()):
                litert_export.quantize("fp16", source, path)
            return [path], []
        kept = write_fp16(self._step, source, path, ranged, self._options)
        return list(read_graph(path).files), kept

    def _judge_transcripts(self, entries: list[Entry], graphs: list[Path], precision: str) -> None:
        if self.task is tasks.GENERATION:
            same = transcripts.of_generation(self._step, self._folder, graphs, self._options)
        elif self.task is tasks.CTC:
            same = transcripts.of_ctc(
                self._step, self._folder, graphs[0], self._exported["ctc_blank"], self._options
            )
        else:
            return
        for entry in entries:
            entry.update(transcripts=len(same), same_transcripts=sum(same))
            if not all(same):
                message = f"{same.count(False)} of {len(same)} greedy outputs differ from PyTorch's"
                finding = "bug" if precision == "fp32" else "too_coarse"
                entry.update(verdict="fail", finding=finding, message=message)

    def _bundle(self, entry: Entry, part: str, graph: Path, report: Path, *more: str) -> None:
        bundle = self._folder.bundle(part, entry["precision"])
        if entry["verdict"] != "pass":
            if bundle.exists():
                self._step.notes.append(f"{bundle} is of an earlier run, and was left as it is.")
            return
        name = re.sub(
            "[^a-z0-9]+", "_", f"{self._folder.model.name} {part} {entry['precision']}".lower()
        )
        words = [
            f"--graph={graph}",
            f"--validation-report={report}",
            f"--output-dir={bundle}",
            *more,
        ]
        words += ["--provider=cpu", f"--component={name}_cpu_only"]
        words += [f"--checkpoint-revision={self._source.revision}"] if self._source.revision else []
        self._must("bundle_head", bundle.with_name(f"{bundle.name}.bundling.json"), *words)
        verify = [sys.executable, str(_SCRIPTS / "verify_bundle.py"), str(bundle)]
        if _exit_code(*verify):
            raise GateFailure(f"{bundle} does not verify. See the output above.")
        entry["bundle"] = relative(bundle, self._folder.model)

    def decoder(self, precision: str) -> list[Entry]:
        """A causal language model goes through the steps of decode-check."""
        if precision == "fp16":
            self._step.notes.append("The exporters of language models write no fp16 for a CPU.")
            return []
        flags, stem = self._flags, f"decode_{self._folder.runtime}_{precision}"
        exported = self._must(
            "export_decode",
            self._folder.model / f"export_{stem}.json",
            *self._common,
            f"--precision={precision}",
        )
        graph, report = Path(exported["graph"]), self._folder.model / f"{stem}.json"
        words = [
            f"--graph={graph}",
            f"--model={flags.model}",
            f"--precision={precision}",
            self._threads,
        ]
        words += [f"--records={flags.inputs}", *self._column] if flags.inputs else []
        document = self._script("check_decode", report, *words)
        entry = self._entry("", precision, document, graph)
        left = [f"Not checked in {precision}: {part}." for part in document.get("not_checked", ())]
        self._step.notes += left
        self._step.unchecked += [
            p for p in document.get("not_checked", ()) if p not in self._step.unchecked
        ]
        entry["bytes"] = sum(file["bytes"] for file in exported["edgeproof"]["outputs"])
        if speed := document.get("speed"):
            entry.update(
                peak_memory_bytes=speed["memory_bytes"],
                latency_ms=1000 / speed["tokens_per_second"],
            )
        self._bundle(entry, "", graph, report)
        return [entry]
