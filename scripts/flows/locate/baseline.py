"""The locate step for ONNX: rank the nodes, repair the fewest, and judge the repaired graph."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from itertools import accumulate
from pathlib import Path

from edgeproof.backends.options import RunOptions
from edgeproof.check import fp16_check
from edgeproof.check.reporting import name_precision
from edgeproof.compare.cases import OutputOptions
from edgeproof.compare.judge import Judge
from edgeproof.compare.limits import Limits
from edgeproof.console import say
from edgeproof.errors import GateFailure, StepError
from edgeproof.graphs import Graph
from edgeproof.running.examination import Examination
from edgeproof.running.examine import examine
from edgeproof.running.feeds import feed_for
from edgeproof.running.loop import CheckLoop, open_graph
from edgeproof.running.references import open_reference
from edgeproof.running.workload import Workload
from edgeproof.steps.gates import Control
from edgeproof.steps.report import CaseCount
from edgeproof.steps.step import Step
from edgeproof.storage.arrays import Arrays
from flows.locate.search import fewest_repairs
from flows.toolchains.onnx.ranking.network import Network, load_networks
from flows.toolchains.onnx.ranking.repair import save_repaired
from flows.toolchains.onnx.ranking.suspects import Suspect, Suspects
from flows.toolchains.registry import toolchain_of

# A repair that replaces more than a spelled-out norm or activation shows a place, not a node.
MAX_NODES_IN_A_REPAIR = 16
_FIRST_PROBE_VALUES = 256  # of the failing cases' inputs; each further round takes four times more
_SHOWN = 5
_FEWER_TRIED = 3


@dataclass(frozen=True)
class _Verdict:
    found: Examination
    judge: Judge  # it holds that graph's noise

    @property
    def failed(self) -> str:
        return Control.judged("", self.found.whole.checks).detail


@dataclass(frozen=True)
class _Checker:
    """The check of `check_graph`, for the graph, its baseline and its repairs."""

    step: Step
    graph: Graph
    judge: Judge
    options: RunOptions

    def check(self, label: str, graph: Graph, cases: Sequence[str] | None = None) -> _Verdict:
        say(f"checking the {label}")
        judge = self.judge.for_graph(graph.outputs)
        with CheckLoop(self.step, graph, self.options, keep=False) as loop:
            work = Workload(graph, judge.reference, cases)
            return _Verdict(examine(loop, judge, work, with_controls=False), judge)

    def check_repaired(
        self,
        suspects: Suspects,
        names: Sequence[str],
        work: Path,
        cases: Sequence[str] | None = None,
    ) -> _Verdict:
        regions = [region for name in names for region in suspects.regions[name]]
        repaired = replace(save_repaired(suspects.cut, regions, work), outputs=self.graph.outputs)
        return self.check("repaired graph", repaired, cases)

    def probes(self, verdict: _Verdict, values: int) -> list[str]:
        """Failing cases of at most that many input values, or one. Their noise is best known."""
        size = Workload(self.graph, self.judge.reference).size
        cases = sorted(
            verdict.found.failing(), key=lambda c: (c not in verdict.found.copies, size(c))
        )
        return cases[: max(sum(total <= values for total in accumulate(map(size, cases))), 1)]


def locate_node(
    step: Step,
    graph_path: Path,
    baseline_path: Path,
    reference_path: Path,
    limits_of: Callable[[str], Limits],
    precision: str | None,
    options: RunOptions,
    outputs: OutputOptions | None = None,
) -> None:
    step.subject["model"] = graph_path.name
    step.fields.update(culprits=[], ranking=[])
    graph, baseline = (open_graph(step, path) for path in (graph_path, baseline_path))
    _refuse_unlike(graph, baseline)
    reference = open_reference(step, reference_path, graph, outputs)
    if reference.unmatched and "fitted" not in reference.about:
        raise StepError(
            f"{reference_path} has {reference.unmatched[0]!r}, which {graph_path} lacks. No node "
            "can be blamed for that: export it again, or leave the tensor out with --exclude."
        )
    limits = limits_of(name_precision(step, graph, precision))
    checker = _Checker(step, graph, Judge(graph.outputs, reference, limits, outputs), options)
    step.fields["gates"] = checker.judge.describe([])
    if not (sound := checker.check("baseline", baseline)).found.whole.passed:
        raise StepError(
            f"the baseline {baseline_path} itself fails the {limits.precision} gates: "
            f"{sound.failed}. Give a baseline that passes `make check`."
        )
    verdict = checker.check("graph", graph)
    if verdict.found.whole.passed:
        step.message_on_pass = f"nothing diverges: the graph holds the {limits.precision} gates"
        if limits.precision == "fp16":
            step.notes.append(fp16_check.LEFT_OPEN)
    else:
        step.controls.append(Control.judged("the graph with no repair", verdict.found.whole.checks))
        work = step.scratch()
        verdict = _prove(
            checker, load_networks(graph_path, baseline_path, work), verdict, sound, work
        )
    step.checks += verdict.found.whole.checks
    step.fields["gates"] = verdict.judge.describe(step.checks)
    step.count = CaseCount(len(reference.cases), len(reference.cases))


def _refuse_unlike(graph: Graph, baseline: Graph) -> None:
    for one in (graph, baseline):
        if not toolchain_of(one).compares_with_a_baseline:
            raise StepError(
                f"{one.path} is no ONNX graph. Leave BASELINE out: its tensors "
                "are compared with PyTorch's."
            )
    ours, theirs = (
        {*(name for name, tensor in one.inputs.items() if not tensor.optional), *one.outputs}
        for one in (graph, baseline)
    )
    if ours != theirs:
        raise StepError(
            f"only one of {graph.path} and {baseline.path} has the input or output "
            f"{min(ours ^ theirs)!r}. Give a baseline of the same model, with the same names."
        )


def _prove(
    checker: _Checker,
    networks: tuple[Network, Network],
    faulty: _Verdict,
    sound: _Verdict,
    work: Path,
) -> _Verdict:
    """Search on a few failing cases, then judge all. A case that still fails joins the few.

    A fault changes the noise too. So the search only borrows the latest graph's, and each
    conclusion rests on a check of the repaired graph against its own.
    """
    step, reference, latest = checker.step, checker.judge.reference, faulty
    enough, log = _FIRST_PROBE_VALUES, step.log("locate_fault.runtime.log")
    probes, tried = checker.probes(faulty, enough), []
    while True:
        feeds = {case: feed_for(checker.graph, reference, case) for case in probes}
        with Suspects(*networks, list(feeds.values()), checker.options, work, log) as suspects:
            ranking = suspects.rank()
            step.fields["ranking"] = [asdict(suspect) for suspect in ranking]
            orders = [suspect.name for suspect in ranking], list(suspects.regions)
            searches = (
                fewest_repairs(*orders, partial(_holds, v.judge, suspects, feeds))
                for v in (latest, sound)
            )
            names = next(filter(None, searches), None)
        if names is None:
            raise _not_pinned(ranking, "no choice of repairs makes the gates hold")
        latest = checker.check_repaired(suspects, names, work)
        if latest.found.whole.passed:
            break
        if (attempt := (names, set(probes))) in tried:
            raise _not_pinned(ranking, f"with {', '.join(names)} repaired, {latest.failed}")
        tried.append(attempt)
        enough *= 4
        probes = list(dict.fromkeys([*probes, *checker.probes(latest, enough)]))
    # A fault that flattens the output hides the noise, and sound nodes then seem to need repair.
    tried_alone = min(len(names) - 1, _FEWER_TRIED) if faulty.found.whole.unexplained else 0
    for count in range(1, tried_alone + 1):
        if (fewer := checker.check_repaired(suspects, names[:count], work)).found.whole.passed:
            names, latest = names[:count], fewer
            break

    regions = [region for name in names for region in suspects.regions[name]]
    for region in regions:
        working = [node for node in region.nodes if networks[0].carries_data(node)]
        if len(working) > MAX_NODES_IN_A_REPAIR:
            first, last = (networks[0].nodes[working[end]].name for end in (0, -1))
            raise _not_pinned(
                ranking,
                f"it lies among the {len(working)} nodes from {first} to {last}, where no tensor "
                "has a partner in the baseline",
            )
    step.fields["culprits"] = names
    _show(ranking, names)
    step.notes.append("These gates were measured on the repaired graph. The graph itself fails.")
    step.message_on_pass = f"the fault is in {', '.join(names)}; with that repaired, the gates hold"
    return latest


def _holds(
    judge: Judge, suspects: Suspects, feeds: dict[str, Arrays], repaired: frozenset[str]
) -> bool:
    compared = (
        (c, judge.compare(c, suspects.switched.run(feed, repaired).outputs))
        for c, feed in feeds.items()
    )
    return Examination().take(judge, compared).whole.passed


def _not_pinned(ranking: Sequence[Suspect], why: str) -> GateFailure:
    _show(ranking, [])
    return GateFailure(
        f"the fault is not pinned down: {why}. The report's ranking lists the suspects; a "
        "baseline that is built more like the graph may narrow them."
    )


def _show(ranking: Sequence[Suspect], culprits: Sequence[str]) -> None:
    others = [suspect.name for suspect in ranking if suspect.name not in culprits][:_SHOWN]
    for suspect in ranking:
        if suspect.name in (*culprits, *others):
            told = [f"own SNR {suspect.local_snr_db:.1f} dB"]
            told = ["overflows fp16"] if suspect.overflows else told
            if suspect.output_snr_db is not None:
                told.append(f"at the output {suspect.output_snr_db:.1f} dB")
            if len(suspect.nodes) > 1:
                told.append(f"repaired as one of {len(suspect.nodes)} nodes")
            role = "CULPRIT" if suspect.name in culprits else "suspect"
            say(f"  {role}  {suspect.name}: {', '.join(told)}")
