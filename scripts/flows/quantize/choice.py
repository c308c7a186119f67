"""Judge the search's candidates in turn on the held-out cases, and publish the first that holds."""

import shutil
from dataclasses import asdict, replace
from pathlib import Path

from edgeproof.check.graph_check import check_graph
from edgeproof.compare import budget
from edgeproof.compare.judge import Judge
from edgeproof.compare.limits import Limits
from edgeproof.compare.reference import Reference
from edgeproof.errors import GateFailure
from edgeproof.graphs import Graph
from edgeproof.running.loop import open_graph
from edgeproof.steps.findings import Finding
from edgeproof.steps.step import Step
from edgeproof.storage.recipes import RecipeRecord
from edgeproof.storage.sealed import seal
from flows.figures.cost import BesideFp32, processor_of
from flows.figures.table import as_text
from flows.figures.variants import Variant, recipe_in_words, what_to_try, worst_figures
from flows.quantize.job import Job
from flows.quantize.search import Search
from flows.quantize.trial import Trial
from flows.toolchains.staging import staged


class Choice:
    def __init__(
        self, step: Step, search: Search, graph: Graph, held_out: Reference, job: Job
    ) -> None:
        self._step, self._search, self._trials, self._job = step, search, search.trials, job
        self._float_graph, self._held_out = graph, held_out
        self._judge = Judge(graph.outputs, held_out, job.limits, job.outputs)
        self._notes_before = list(step.notes)
        self._tried = 0
        self._checked: dict[Path, Graph] = {}

    def publish_first_that_holds(self) -> None:
        """If none does, the step holds the check of the last one."""
        last = self._try_in_turn()
        if last and self._trials.graph_of(last) not in self._checked:
            self._check(last)  # `surely_fails` spared it the check, but the report needs one
        self._trials.remove_all_but(self._checked)
        if not last:
            raise self._no_candidate()

        graph = self._checked[self._trials.graph_of(last)]
        beside = self._beside_fp32(last, graph)
        self._describe(last, beside)
        if self._step.judge()[0] == "pass":
            self._publish(last, graph, beside)
        else:
            self._step.notes.append(f"Nothing is published. {self._way_out()}.")

    def _try_in_turn(self) -> Trial | None:
        """Returns the last candidate that was tried."""
        candidate = None
        for candidate in self._search.candidates():
            self._tried += 1
            judge = self._judge.for_graph(self._float_graph.outputs, self._limits(self._tried))
            if not self._trials.surely_fails(candidate, judge):
                self._check(candidate)
                if self._step.judge()[0] == "pass" or self._has_a_bug():
                    break
            if self._has_too_few_samples_for_another():
                break
        return candidate

    def _limits(self, number: int) -> Limits:
        """Of the candidate of that number, counted from 1."""
        return self._job.limits.for_candidate(self._job.first_candidate + number - 1)

    def _check(self, candidate: Trial) -> None:
        """The whole check, with the proof. It replaces the evidence of any earlier candidate."""
        step, job, path = self._step, self._job, self._trials.graph_of(candidate)
        self._trials.quantizer.prepare_for_proof(path, self._held_out.weight_files)
        seal(path.parent)
        step.checks, step.controls, step.told, step.unchecked = [], [], [], []
        step.notes, step.next_on_failure = list(self._notes_before), ""
        graph = self._checked[path] = open_graph(step, path)
        limits = self._limits(self._tried)
        check_graph(step, graph, self._held_out, limits, job.options, outputs=job.outputs)

    def _has_a_bug(self) -> bool:
        """No more exact recipe would cure that."""
        return bool(self._step.fields["proof"]["computation"] == "differs")

    def _has_too_few_samples_for_another(self) -> bool:
        """Each further candidate must pass with more confidence."""
        limits = self._limits(self._tried + 1)
        if not limits.max_drop or limits.one_of_a_pair:
            return False
        return budget.fewest_samples(limits) > self._judge.sample_count

    def _no_candidate(self) -> GateFailure:
        if any(trial.outcome.passed for trial in self._trials.made):
            self._step.finding = Finding.NO_GAIN
            return GateFailure(
                "each recipe that holds needs more memory than fp32. GOAL=size takes one anyway."
            )
        self._step.finding = Finding.NO_RECIPE
        cause = self._trials.made[-1].outcome.error
        return GateFailure(f"no recipe suits this graph, so nothing is published: {cause}")

    def _way_out(self) -> str:
        if self._has_too_few_samples_for_another():
            needed = budget.fewest_samples(self._limits(self._tried + 1))
            return (
                "Each further candidate must pass with more confidence, and the next would need "
                f"{needed} held-out samples. Give more inputs"
            )
        return what_to_try(self._job.limits.max_drop)

    def _beside_fp32(self, chosen: Trial, graph: Graph) -> BesideFp32:
        own = replace(chosen.cost, bytes=self._size_of(graph))
        fp32 = replace(self._trials.fp32_cost, bytes=self._size_of(self._float_graph))
        return BesideFp32(own, fp32, processor_of(self._step.block()), self._job.goal)

    def _describe(self, chosen: Trial, beside: BesideFp32) -> None:
        step, cost = self._step, beside.own
        step.fields.update(asdict(cost), recipe=chosen.recipe, float_layers=chosen.float_layers)
        step.fields.update(size_ratio=(cost.bytes or 0) / (beside.fp32.bytes or 1))
        step.fields.update(tried=self._tried, later_recipes=self._recipes_after(chosen))

        variant = Variant(self._job.variant, step.judge()[0], finding=step.finding, cost=cost)
        variant.figures = worst_figures(step.fields)
        variant.recipe = recipe_in_words(chosen.recipe, chosen.float_layers)
        step.fields["variants"] = [one.as_json() for one in variant.with_fp32(beside)]
        step.told += as_text(variant.with_fp32(beside))
        step.notes.append(f"Candidates judged on the held-out cases: {self._tried}.")
        if cost.beats(beside.fp32, beside.goal) is False:
            step.notes.append(f"It does not beat the float graph in {beside.goal}.")

    def _recipes_after(self, chosen: Trial) -> list[str]:
        """Those that `qualify` may go on with, if this one fails on a host."""
        if chosen.float_layers or self._has_too_few_samples_for_another():
            return []
        order = self._search.order
        return order[order.index(chosen.recipe) + 1 :]

    def _size_of(self, graph: Graph) -> int:
        return sum(self._step.input(file).bytes for file in graph.files)

    def _publish(self, chosen: Trial, graph: Graph, beside: BesideFp32) -> None:
        step, output = self._step, self._job.output
        with staged(output) as partial:
            for file in graph.files:
                shutil.copyfile(file, partial.with_name(file.name))
        hashes = [step.output(output.with_name(file.name)).sha256 for file in graph.files]
        searched = sorted(self._held_out.searched or ())
        record = RecipeRecord(chosen.recipe, chosen.float_layers, searched, asdict(beside))
        record.write(step.root, hashes)
        step.message_on_pass = f"{output} is written"
