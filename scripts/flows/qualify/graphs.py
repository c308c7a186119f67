"""The variants of any model but a language model: make, check and bundle each of its graphs."""

from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

from edgeproof.backends.options import RunOptions
from edgeproof.compare import budget
from edgeproof.compare.limits import PRECISIONS, Limits
from edgeproof.compare.reference import OutputOptions
from edgeproof.console import chatter_to
from edgeproof.graphs import read_graph
from edgeproof.storage.keys import content_key
from edgeproof.storage.recipes import RecipeRecord
from flows.figures import variants
from flows.figures.cost import GOALS
from flows.qualify.place import Place
from flows.qualify.run import Entry, Run
from flows.toolchains.litert import litert_export
from flows.toolchains.onnx.fp16 import write_fp16

# Each try of an encoder-decoder is a check of two graphs, and then of the whole.
_OF_AN_ENCODER_DECODER = ("mixed", "nbits8-32", "nbits8-exact")
_OF_THE_WHOLE = (
    "transcripts", "same_transcripts", "word_error_rate", "utterance_ms", "picks", "same_picks",
)  # fmt: skip


@dataclass
class _Graph:
    entry: Entry
    path: Path
    report: Path
    later_recipes: tuple[str, ...] = ()

    @property
    def passed(self) -> bool:
        return bool(self.entry["verdict"] == "pass")


class GraphRun(Run):
    def export(self) -> None:
        flags, place = self.flags, self.place
        words = [*self.exported_as, *self.column, f"--place={place.name}"]
        words += [f"--inputs={flags.inputs}"] if flags.inputs else []
        words += ["--fixed"] * place.is_npu + ["--few"] * bool(place.unreal)
        report = self.folder.report("export")
        exported = self.steps.must("recording and exporting", "export_model", report, *words)
        first_limits = Limits.from_flags("int8", flags).for_candidate(1)
        budget.refuse_too_few(exported["samples"], first_limits, is_a_search=True)
        self._samples: int = exported["samples"]
        self.step.subject["model"] = exported["edgeproof"]["subject"]["model"]
        self.step.notes += exported["edgeproof"]["notes"]
        self.public_notes += exported["public_notes"]
        self._parts: list[str] = exported["parts"]
        self._in_fp32: dict[str, _Graph] = {}
        self.add_licence()

    def _place_of(self, variant: str) -> Place:
        """An NPU takes no fp32, so that graph shows only that the export is sound."""
        unasked = variant == "fp32" and variant not in (self.flags.variant or ())
        return Place() if unasked and self.place.is_npu else self.place

    def variant(self, name: str) -> list[Entry]:
        """What holds here may fail on a host, or as a whole. The next recipe is then tried."""
        recipes = tuple(self.flags.int8_recipe) if name == "int8" else ()
        by_kernels = self.folder.runtime == "onnx" and self.flags.goal != "size"
        if name == "int8" and self._parts[0] == "encoder" and by_kernels and not self.place.is_npu:
            recipes = recipes or _OF_AN_ENCODER_DECODER
        graphs = {part: self._checked(part, name, recipes) for part in self._parts}
        for attempt in count(1):
            if name == "fp32":
                self._in_fp32 = graphs
            # A part that did not pass ships in fp32, so the others are tried beside that.
            shipped = [g if g.passed else self._in_fp32[part] for part, g in graphs.items()]
            passed = [graph for graph in graphs.values() if graph.passed]
            whole = self._check_whole(name, shipped, passed, attempt)
            again = {part: g for part, g in graphs.items() if g.later_recipes and not g.passed}
            if not again or not self._has_samples_for(attempt + 1):
                break
            for part, earlier in again.items():
                tried = earlier.entry["tried"]
                graphs[part] = self._checked(part, name, earlier.later_recipes, tried)
                graphs[part].entry["tried"] += tried
        entries = [graph.entry for graph in graphs.values()]
        for entry in entries:  # only now, as an earlier try's graph is written over
            if entry["graph"]:
                self.step.input(self.folder.model / entry["graph"])
        words = [f"--graph={shipped[0].path}", f"--validation-report={shipped[0].report}"]
        if whole:
            words += [f"--second-graph={shipped[1].path}", f"--second-report={shipped[1].report}"]
            words.append(f"--whole-report={whole}")
        self.bundle(entries, self._place_of(name), *words)
        return entries

    def _has_samples_for(self, candidate: int) -> bool:
        limits = Limits.from_flags("int8", self.flags).for_candidate(candidate)
        return not limits.max_drop or self._samples >= budget.fewest_samples(limits)

    def _running(self, variant: str) -> list[str]:
        words = [f"--precision={variants.precision_of(variant)}", f"--threads={self.threads}"]
        return words + self.limits(variant)

    def _outputs(self) -> list[str]:
        words = OutputOptions.from_flags(self.flags).as_flags()
        return [*words, "--one-of-a-pair"] if self._parts[0] == "encoder" else words

    def _checked(self, part: str, variant: str, recipes: tuple[str, ...], tried: int = 0) -> _Graph:
        """`tried` is the number of candidates that the held-out inputs have judged already."""
        folder, place = self.folder, self._place_of(variant)
        path, report = folder.graph(part, variant), folder.report(part, variant)
        label, made = variants.label({"part": part, "precision": variant}), dict[str, Any]()
        search: Entry = {}
        if PRECISIONS[variants.precision_of(variant)].quantizes:
            search = self._quantized(part, variant, recipes, label, tried + 1)
            made = _of_the_search(search, with_cost=place == place.for_search)
            if search["edgeproof"]["verdict"] != "pass":
                entry = self.entry(part, variant, search, None) | made
                return _Graph(entry, path, report)
        elif variant == "fp16":
            made = self._halved(part, path)
        words = [f"--graph={path}", f"--reference={folder.reference(part)}", f"--report={report}"]
        words += [*self._running(variant), *["--fp16-on-cpu"] * self.flags.fp16_on_cpu]
        words += [f"--candidate={tried + search['tried']}"] if search else []
        words += [*["--measure-cost"] * ("latency_ms" not in made), *self._outputs()]
        document = self.steps.run(f"{label}: checking", "check_graph", report, *words, place=place)
        is_a_bug = document.get("proof", {}).get("computation") == "differs"
        return _Graph(
            self.entry(part, variant, document, path) | made,
            path,
            place.home_of(report, self.step.root),
            () if is_a_bug else tuple(search.get("later_recipes", ())),
        )

    def _quantized(
        self, part: str, variant: str, recipes: tuple[str, ...], label: str, candidate: int
    ) -> Entry:
        folder, place = self.folder, self.place.for_search
        for stale in (folder.graph(part, variant), folder.report(part, variant)):
            stale.unlink(missing_ok=True)
        report = folder.report("quantize", part, variant)
        words = [f"--graph={folder.graph(part, 'fp32')}", f"--output={folder.graph(part, variant)}"]
        words += [f"--search={folder.search(part)}", f"--held-out={folder.reference(part)}"]
        words += [f"--report={report}", f"--goal={self.flags.goal}", *self._running(variant)]
        words += [f"--precision={variant}", *["--for-npu"] * self.place.is_npu]
        words.append(f"--candidate={candidate}")
        if place == self._place_of("fp32") == self.place:  # so that one graph has one figure
            words.append(f"--fp32-report={self._in_fp32[part].report}")
        words += [*(["--recipe", *recipes] if recipes else []), *self._outputs()]
        doing = f"{label}: choosing a recipe"
        return self.steps.run(doing, "quantize_graph", report, *words, place=place)

    def _halved(self, part: str, path: Path) -> Entry:
        folder, step, source = self.folder, self.step, self.folder.graph(part, "fp32")
        ranged = [] if self.flags.fp16_on_cpu else [folder.search(part), folder.reference(part)]

        def halve() -> tuple[list[Path], list[str]]:
            if folder.runtime == "litert":
                with chatter_to(step.log()):
                    litert_export.quantize("fp16", source, path)
                return [path], []
            kept = write_fp16(step, source, path, ranged, RunOptions(self.threads))
            return list(read_graph(path).files), kept

        made_from = [step.input(file) for file in (*read_graph(source).files, *ranged)]
        kept = step.cached(content_key(source=made_from, name=str(path)), halve)
        hashes = [step.output(file).sha256 for file in read_graph(path).files]
        RecipeRecord("fp16", kept).write(step.root, hashes)
        return {"recipe": f"{len(kept)} nodes in fp32" if kept else None}

    def _check_whole(
        self, variant: str, shipped: list[_Graph], own: list[_Graph], attempt: int
    ) -> Path | None:
        """Of a model of two graphs. Its verdict is that of each of them."""
        if len(shipped) < 2 or not own or not all(graph.passed for graph in shipped):
            for graph in own if len(shipped) > 1 else ():
                graph.entry.update(verdict="fail", message="its other graph did not pass")
            return None
        folder, place = self.folder, self._place_of(variant)
        report = folder.report("whole", variant)
        words = [f"--graph={shipped[0].path}", f"--second-graph={shipped[1].path}"]
        if self._parts[0] == "encoder":
            words.append(f"--reference={folder.whole}")
        else:
            words += [f"--reference={folder.reference('image')}"]
            words += [f"--second-reference={folder.reference('text')}"]
        words += [f"--report={report}", f"--candidate={attempt}", *self._running(variant)]
        doing = f"{variant}: checking both graphs together"
        document = self.steps.run(doing, "check_whole", report, *words, place=place)
        block = document["edgeproof"]
        for graph in own:
            graph.entry |= {key: document[key] for key in _OF_THE_WHOLE if key in document}
            graph.entry |= variants.scores_of(document)
            if block["verdict"] != "pass":
                message = block["conclusion"] or block["message"]
                graph.entry.update(verdict="fail", finding=block["finding"], message=message)
        return place.home_of(report, self.step.root)


def _of_the_search(search: Entry, with_cost: bool) -> Entry:
    recipe, in_float = search.get("recipe"), len(search.get("float_layers", ()))
    made = {"recipe": f"{recipe}, {in_float} in float" if in_float else recipe}
    cost = {key: search.get(key) for key in GOALS.values()} if with_cost else {}
    return {**made, **cost, "tried": search.get("tried", 0)}
