"""Take a model through the steps that exist, variant by variant, and gather what they report."""

import os
import re
from argparse import Namespace
from pathlib import Path
from typing import Any

from edgeproof import machine
from edgeproof.compare.gates import Check
from edgeproof.compare.precision import PRECISIONS
from edgeproof.console import chatter_to
from edgeproof.errors import GateFailure, StepError
from edgeproof.graphs import read_graph
from edgeproof.running.references import open_reference
from edgeproof.runtimes.options import RunOptions
from edgeproof.steps.step import Step
from edgeproof.storage.files import discard, relative, write_bytes
from edgeproof.storage.folders import Origin
from edgeproof.storage.keys import content_key
from flows.models import litert_export, sources, tasks, variants
from flows.models.cost import GOALS, measure_cost
from flows.models.earlier import free_place, is_bundle
from flows.models.fp16 import write_fp16
from flows.models.own_module import is_own
from flows.qualify import transcripts
from flows.qualify.folder import Folder
from flows.qualify.steps import Steps

_NO_BUG = ("too_coarse", "no_gain", "no_recipe", "overflow")

Entry = dict[str, Any]


def qualify(step: Step, flags: Namespace, folder: Folder) -> None:
    discard(card := folder.model / "qualify.md", b"Checked by edgeproof")
    run = _Run(step, flags, folder)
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
    unpaid = _what_does_not_pay(entries, flags.goal)
    step.notes += unpaid
    step.told += variants.as_text(entries)
    step.told += [f"{variants.label(e)}: {e['message']}" for e in entries if not e["bundle"]]
    write_bytes(card, variants.as_markdown(step.fields, run.public_notes + unpaid).encode())
    bundled = [variants.label(entry) for entry in entries if entry["bundle"]]
    step.message_on_pass = f"bundled in {folder.own}: {', '.join(bundled)}"
    step.advice = f"Ship a bundle, or see the details with `make report`, and in {step.log()}."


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


class _Run:
    def __init__(self, step: Step, flags: Namespace, folder: Folder) -> None:
        self._step, self._flags, self._folder = step, flags, folder
        self._steps = Steps(flags.root, step.log())
        self._options = RunOptions(flags.threads or machine.default_threads(4))
        self._threads = f"--threads={self._options.threads}"
        self._column = [f"--text-column={flags.text_column}"] if flags.text_column else []
        self._named = [f"--model={flags.model}", f"--name={folder.model.name}"]
        self._common = [*self._named, f"--runtime={folder.runtime}"]
        self._common += [f"--length={flags.length}"] if flags.length else []
        self.task, self.public_notes = tasks.VALUES, list[str]()
        step.subject = {"source": Origin.of_model(flags.model, step.root).id}
        if not is_own(flags.model):
            source = sources.resolve(flags.model, step.root)
            step.subject, self.task = source.subject(step), tasks.task_of(source)
        if flags.length and folder.runtime != "litert":
            raise StepError("L= fixes the length on LiteRT, and ONNX takes any. Leave it out.")
        if self.task is not tasks.CAUSAL:
            words = [*self._common, *self._column]
            words += [f"--inputs={flags.inputs}"] if flags.inputs else []
            self._exported = self._steps.must(
                "recording and exporting", "export_model", folder.report("export"), *words
            )
            step.subject["model"] = self._exported["edgeproof"]["subject"]["model"]
            step.notes += self._exported["edgeproof"]["notes"]
            self.public_notes += self._exported["public_notes"]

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
        passed = [entry for entry in entries if entry["verdict"] == "pass"]
        if passed and self.task is tasks.GENERATION:
            self._judge_transcripts(passed, graphs, precision)
        for part, entry in zip(parts, entries, strict=True):
            self._bundle(entry, part, folder.graph(part, precision), folder.report(part, precision))
        return entries

    def _checked(self, part: str, precision: str) -> Entry:
        folder, recipe = self._folder, None
        source, path, reference = (
            folder.graph(part, "fp32"),
            folder.graph(part, precision),
            folder.reference(part),
        )
        label = variants.label({"part": part, "precision": precision})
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
            ends = f"--graph={source}", f"--output={path}"
            doing = f"{label}: choosing a recipe"
            found = self._steps.run(doing, "quantize_graph", report, *ends, *sets, *wishes)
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
        document = self._steps.run(f"{label}: checking", "check_graph", report, *words, *more)
        entry = self._entry(part, precision, document, path) | {"recipe": recipe}
        cases = open_reference(self._step, reference, graph := read_graph(path))
        return entry | measure_cost(graph, cases, self._options, self._step.log("cost.runtime.log"))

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
        same = transcripts.of_generation(self._step, self._folder, graphs, self._options)
        for entry in entries:
            entry.update(transcripts=len(same), same_transcripts=sum(same))
            if not all(same):
                message = f"{same.count(False)} of {len(same)} greedy outputs differ from PyTorch's"
                finding = "bug" if precision == "fp32" else "too_coarse"
                entry.update(verdict="fail", finding=finding, message=message)

    def _bundle(self, entry: Entry, part: str, graph: Path, report: Path) -> None:
        bundle = self._folder.bundle(part, entry["precision"])
        if entry["verdict"] != "pass":
            if is_bundle(bundle):
                self._step.notes.append(f"{bundle} is of an earlier run, and was left as it is.")
            return
        name = re.sub(
            "[^a-z0-9]+", "_", f"{self._folder.model.name} {part} {entry['precision']}".lower()
        )
        words = [f"--graph={graph}", f"--validation-report={report}", f"--output-dir={bundle}"]
        words += ["--provider=cpu", f"--component={name}_cpu_only"]
        if bundle.is_dir() and not is_bundle(bundle):  # a damaged one must not stop every run
            os.renames(bundle, free_place(bundle.parent) / bundle.name)
        own_report = bundle.with_name(f"{bundle.name}.bundling.json")
        self._steps.must("", "bundle_head", own_report, *words)
        if self._steps.exit_code(f"{variants.label(entry)}: bundling", "verify_bundle", bundle):
            raise GateFailure(f"{bundle} does not verify. See {self._steps.log}.")
        entry["bundle"] = relative(bundle, self._folder.model)

    def decoder(self, precision: str) -> list[Entry]:
        """A causal language model goes through the steps of decode-check."""
        if precision == "fp16":
            self._step.notes.append("The exporters of language models write no fp16 for a CPU.")
            return []
        flags, stem = self._flags, f"decode_{self._folder.runtime}_{precision}"
        exported = self._steps.must(
            f"{precision}: exporting",
            "export_decode",
            self._folder.model / f"export_{stem}.json",
            *self._common,
            f"--precision={precision}",
        )
        graph, report = Path(exported["graph"]), self._folder.model / f"{stem}.json"
        words = [
            f"--graph={graph}",
            f"--report={report}",
            *self._named,
            f"--precision={precision}",
            self._threads,
        ]
        words += [f"--records={flags.inputs}", *self._column] if flags.inputs else []
        document = self._steps.run(f"{precision}: checking", "check_decode", report, *words)
        entry = self._entry("", precision, document, graph)
        left = [f"Not checked in {precision}: {part}." for part in document.get("not_checked", ())]
        self._step.notes += left
        self.public_notes += [note.partition(" (")[0] for note in left]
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
