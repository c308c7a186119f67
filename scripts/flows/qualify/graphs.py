"""The variants of any model but a language model: make, check and bundle each of its graphs."""

from dataclasses import asdict, dataclass, replace
from itertools import count
from pathlib import Path
from typing import Any

from edgeproof.backends.registry import read_graph
from edgeproof.compare import budget
from edgeproof.compare.cases import OutputOptions
from edgeproof.compare.limits import Limits
from edgeproof.graphs.precision import PRECISIONS
from edgeproof.steps.findings import Finding
from edgeproof.storage.files import relative
from edgeproof.storage.keys import content_key
from edgeproof.storage.recipes import RecipeRecord
from flows.figures.cost import BesideFp32, Cost, processor_of
from flows.figures.variants import Variant, label_of, precision_of, recipe_in_words, scores_of
from flows.qualify.options import named_variants
from flows.qualify.place import Place
from flows.qualify.run import Run
from flows.toolchains.registry import TOOLCHAINS, toolchain_of

_OF_THE_WHOLE = (
    "transcripts", "same_transcripts", "word_error_rate", "utterance_ms", "picks", "same_picks",
)  # fmt: skip
_NO_GAIN = "it is neither smaller nor faster than fp32 by enough to matter"


@dataclass
class _Graph:
    variant: Variant
    path: Path
    report: Path
    processor: str = ""  # that checked it
    later_recipes: tuple[str, ...] = ()  # to go on with, if it fails

    @property
    def passed(self) -> bool:
        return self.variant.passed


class GraphRun(Run):
    def export(self) -> None:
        flags, place = self.flags, self.place
        words = [*self.exported_as, *self.column, f"--place={place.name}"]
        words += [f"--inputs={flags.inputs}"] if flags.inputs else []
        words += ["--fixed"] * place.is_npu + ["--few"] * bool(place.unreal)
        words += OutputOptions(state=dict(flags.state)).as_flags()
        report = self.folder.report("export")
        exported = self.steps.must("recording and exporting", "export_model", report, *words)
        first_limits = Limits.from_flags("int8", flags).for_candidate(1)
        budget.refuse_too_few(exported["samples"], first_limits, is_a_search=True)
        self._samples: int = exported["samples"]
        self.step.subject["model"] = exported["edgeproof"]["subject"]["model"]
        self.step.fields["task"] = exported["task"]
        self.step.notes += exported["edgeproof"]["notes"]
        self.public_notes += exported["public_notes"]
        self._parts: list[str] = exported["parts"]
        self._in_fp32: dict[str, _Graph] = {}
        self.add_licence()

    def _place_of(self, variant: str) -> Place:
        """An NPU takes no fp32, so that graph shows only that the export is sound."""
        unasked = variant == "fp32" and variant not in (self.flags.variant or ())
        return Place() if unasked and self.place.is_npu else self.place

    def variant(self, name: str) -> list[Variant]:
        """What holds here may fail on a host, or as a whole. The next recipe is then tried."""
        graphs = {part: self._checked(part, name, self._recipes(name)) for part in self._parts}
        if name == "fp32":
            self._in_fp32 = graphs
        for attempt in count(1):
            # A part that did not pass ships in fp32, so the others are tried beside that.
            shipped = [g if g.passed else self._in_fp32[part] for part, g in graphs.items()]
            passed = [graph.variant for graph in graphs.values() if graph.passed]
            whole_report = self._check_whole(name, shipped, passed, attempt)
            failed = {part: g for part, g in graphs.items() if g.later_recipes and not g.passed}
            if not (failed and self._has_samples_for(attempt + 1)):
                break
            for part, graph in failed.items():
                graphs[part] = self._checked(part, name, graph.later_recipes, graph.variant.tried)

        variants = [graph.variant for graph in graphs.values()]
        for variant in variants:  # only now, as an earlier try's graph is written over
            if variant.graph:
                self.step.input(self.folder.model / variant.graph)
        if name != "fp32":
            self._weigh_against_fp32(name, graphs)
        first, *others = shipped
        words = [f"--graph={first.path}", f"--validation-report={first.report}"]
        if whole_report:
            words += [f"--second-graph={others[0].path}", f"--second-report={others[0].report}"]
            words.append(f"--whole-report={whole_report}")
        self.bundle(variants, self._place_of(name), *words)
        return variants

    def _weigh_against_fp32(self, name: str, graphs: dict[str, _Graph]) -> None:
        """A variant that gains nothing is bundled only for a user who asked for it."""
        costs = {
            part: BesideFp32(
                graph.variant.cost,
                self._fp32_cost_on(self.place, part),
                graph.processor,
                self.flags.goal,
            )
            for part, graph in graphs.items()
            if graph.passed
        }
        is_wanted = name in named_variants(self.flags) or self.place.is_npu
        gains = any(beside.own.gains_on(beside.fp32) for beside in costs.values())
        for part, beside in costs.items():
            variant = graphs[part].variant
            self._record_cost(graphs[part].path, beside)
            if not (gains or is_wanted):
                variant.finding = Finding.NO_GAIN
                variant.fail(f"{_NO_GAIN}. VARIANT={name} bundles it anyway.")
            elif not gains:
                self.step.notes.append(f"{variant.label} is bundled as asked, but {_NO_GAIN}.")

    def _fp32_cost_on(self, place: Place, part: str) -> Cost:
        """Only its size, if it was timed on another processor."""
        cost = self._in_fp32[part].variant.cost
        return cost if self._place_of("fp32") == place else Cost(bytes=cost.bytes)

    def _record_cost(self, graph: Path, beside: BesideFp32) -> None:
        hashes = [self.step.input(file).sha256 for file in read_graph(graph).files]
        if record := RecipeRecord.read(self.step.root, hashes):
            replace(record, beside_fp32=asdict(beside)).write(self.step.root, hashes)

    @property
    def _is_encoder_decoder(self) -> bool:
        return self._parts[0] == "encoder"

    def _recipes(self, variant: str) -> tuple[str, ...]:
        """Empty leaves them to the search."""
        if variant != "int8":
            return ()
        if self.flags.int8_recipe:
            return tuple(self.flags.int8_recipe)
        if self._is_encoder_decoder and self.flags.goal != "size" and not self.place.is_npu:
            return TOOLCHAINS[self.folder.runtime].recipes_for_two_graphs
        return ()

    def _has_samples_for(self, candidate: int) -> bool:
        limits = Limits.from_flags("int8", self.flags).for_candidate(candidate)
        return not limits.max_drop or self._samples >= budget.fewest_samples(limits)

    def _running(self, variant: str) -> list[str]:
        words = [f"--precision={precision_of(variant)}", f"--threads={self.threads}"]
        if self.flags.integer_only and PRECISIONS[precision_of(variant)].quantizes:
            words.append("--integer-only")
        return words + self.limits(variant)

    def _outputs(self) -> list[str]:
        words = OutputOptions.from_flags(self.flags).as_flags()
        return [*words, "--one-of-a-pair"] if self._is_encoder_decoder else words

    def _checked(self, part: str, variant: str, recipes: tuple[str, ...], tried: int = 0) -> _Graph:
        """`tried` is the number of candidates that the held-out inputs have judged already."""
        if PRECISIONS[precision_of(variant)].quantizes:
            return self._quantized(part, variant, recipes, tried)
        if variant == "fp16":
            return self._in_fp16(part)
        return self._check(part, variant, "--measure-cost")[0]

    def _in_fp16(self, part: str) -> _Graph:
        """A check on this CPU measures the ranges of the held-out inputs, so the conversion needs
        those only if that check fails."""
        references = [self.folder.search(part), self.folder.reference(part)]
        if self.flags.fp16_on_cpu:
            return self._converted_to_fp16(part, [])
        if self.place == Place():
            graph = self._converted_to_fp16(part, references[:1])
            if graph.passed or graph.variant.finding == Finding.TOO_COARSE:
                return graph
        return self._converted_to_fp16(part, references)

    def _converted_to_fp16(self, part: str, references: list[Path]) -> _Graph:
        recipe = self._write_fp16(part, references)
        graph, _ = self._check(part, "fp16", "--measure-cost")
        graph.variant.recipe = recipe
        return graph

    def _check(self, part: str, variant: str, *more: str) -> tuple[_Graph, dict[str, Any]]:
        folder, place = self.folder, self._place_of(variant)
        path, report = folder.graph(part, variant), folder.report(part, variant)
        words = [f"--graph={path}", f"--reference={folder.reference(part)}", f"--report={report}"]
        words += [*self._running(variant), *more, *self._outputs()]
        if self.flags.fp16_on_cpu:
            words.insert(0, "--fp16-on-cpu")
        doing = f"{label_of(part, variant)}: checking"
        document = self.steps.run(doing, "check_graph", report, *words, place=place)
        checked = Variant.of_report(part, variant, document)
        checked.graph = relative(path, folder.model)
        home = place.home_of(report, self.step.root)
        return _Graph(checked, path, home, processor_of(document["edgeproof"])), document

    def _quantized(self, part: str, variant: str, recipes: tuple[str, ...], tried: int) -> _Graph:
        search = self._search(part, variant, recipes, candidate=tried + 1)
        tried += search.get("tried", 0)
        search_timed_it = self.place == self.place.for_search
        if search["edgeproof"]["verdict"] == "pass":
            more = [f"--candidate={tried}"] + ["--measure-cost"] * (not search_timed_it)
            graph, document = self._check(part, variant, *more)
            if document.get("proof", {}).get("computation") != "differs":
                graph.later_recipes = tuple(search["later_recipes"])
        else:
            places = self.folder.graph(part, variant), self.folder.report(part, variant)
            graph = _Graph(Variant.of_report(part, variant, search), *places)

        graph.variant.tried = tried
        if "recipe" in search:
            graph.variant.recipe = recipe_in_words(search["recipe"], search["float_layers"])
        if search_timed_it:
            graph.variant.cost = Cost.read(search)
        return graph

    def _search(
        self, part: str, variant: str, recipes: tuple[str, ...], candidate: int
    ) -> dict[str, Any]:
        folder, place = self.folder, self.place.for_search
        for stale in (folder.graph(part, variant), folder.report(part, variant)):
            stale.unlink(missing_ok=True)
        report = folder.report("quantize", part, variant)
        words = [f"--graph={folder.graph(part, 'fp32')}", f"--output={folder.graph(part, variant)}"]
        words += [f"--search={folder.search(part)}", f"--held-out={folder.reference(part)}"]
        words += [f"--report={report}", f"--goal={self.flags.goal}", *self._running(variant)]
        words += [f"--precision={variant}", f"--candidate={candidate}"]
        if self.place.is_npu:
            words.append("--for-npu")
        if place == self._place_of("fp32") == self.place:  # so that one graph has one figure
            words.append(f"--fp32-report={self._in_fp32[part].report}")
        if recipes:
            words += ["--recipe", *recipes]
        doing = f"{label_of(part, variant)}: choosing a recipe"
        return self.steps.run(
            doing, "quantize_graph", report, *words, *self._outputs(), place=place
        )

    def _write_fp16(self, part: str, references: list[Path]) -> str | None:
        """Returns its recipe, if some nodes stay in fp32."""
        folder, step = self.folder, self.step
        source, target = folder.graph(part, "fp32"), folder.graph(part, "fp16")

        def write() -> tuple[list[Path], list[str]]:
            kept = toolchain_of(source).write_fp16(step, source, target, references, self.threads)
            return list(read_graph(target).files), kept

        made_from = [step.input(file) for file in (*read_graph(source).files, *references)]
        kept = step.cached(content_key(source=made_from, name=str(target)), write)
        hashes = [step.output(file).sha256 for file in read_graph(target).files]
        RecipeRecord("fp16", kept).write(step.root, hashes)
        return f"{len(kept)} nodes in fp32" if kept else None

    def _check_whole(
        self, name: str, shipped: list[_Graph], passed: list[Variant], attempt: int
    ) -> Path | None:
        """Of a model of two graphs. Its verdict becomes that of those that `passed` alone."""
        if len(shipped) < 2 or not passed:
            return None
        if not all(graph.passed for graph in shipped):
            for variant in passed:
                variant.fail("its other graph did not pass")
            return None

        folder, place = self.folder, self._place_of(name)
        report = folder.report("whole", name)
        words = [f"--graph={shipped[0].path}", f"--second-graph={shipped[1].path}"]
        if self._is_encoder_decoder:
            words.append(f"--reference={folder.whole}")
        else:
            words.append(f"--reference={folder.reference('image')}")
            words.append(f"--second-reference={folder.reference('text')}")
        words += [f"--report={report}", f"--candidate={attempt}", *self._running(name)]
        doing = f"{name}: checking both graphs together"
        document = self.steps.run(doing, "check_whole", report, *words, place=place)
        block = document["edgeproof"]
        for variant in passed:
            variant.figures |= {key: document[key] for key in _OF_THE_WHOLE if key in document}
            variant.figures |= scores_of(document)
            if block["verdict"] != "pass":
                variant.fail(block["conclusion"] or block["message"])
                variant.finding = block["finding"]
        return place.home_of(report, self.step.root)
