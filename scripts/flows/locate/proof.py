"""The locate step for ONNX: rank the nodes, repair the fewest, and judge the repaired graph."""

import tempfile
from collections.abc import Callable, Collection, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path

from edgeproof.console import progress, say
from edgeproof.errors import GateFailure, StepError
from edgeproof.feeds import feed_for
from edgeproof.gates import Check, Control, worst_of
from edgeproof.graph_check import FP16_LEFT_OPEN, open_reference
from edgeproof.graphs import Graph
from edgeproof.judge import Judge, Limits
from edgeproof.loop import open_graph
from edgeproof.reference import Arrays
from edgeproof.runner import Runner, RunOptions, RunRefused, runtime_identity
from edgeproof.step import Rows, Step
from flows.locate.network import Network, load_networks
from flows.locate.precision import inferred_precision
from flows.locate.ranking import Lineup, Suspect
from flows.locate.repair import load_repaired
from flows.locate.search import fewest_repairs

# A repair that replaces more than a spelled-out norm or activation shows a place, not a node.
MAX_NODES_IN_A_REPAIR = 16
_FIRST_PROBE_VALUES = 256  # of the failing cases' inputs; each further round takes four times more
_SHOWN = 5

_Failures = dict[str, list[Check]]


@dataclass(frozen=True)
class _Gates:
    """The judge of `check_graph`, applied to whatever runs a feed."""

    judge: Judge

    def feed(self, case: str, graph: Graph | None = None) -> Arrays:
        return feed_for(graph or self.judge.graph, self.judge.reference, case)

    def size(self, case: str) -> int:
        return sum(values.size for values in self.feed(case).values())

    def run(
        self, label: str, runner: Runner, graph: Graph | None = None, enough: int | None = None
    ) -> tuple[list[Check], _Failures]:
        """The worst of each check, and the failing cases. Stops at `enough` failing values."""
        checks: list[Check] = []
        failures: _Failures = {}
        cases = sorted(self.judge.reference.cases, key=self.size)
        with runner, progress(label, len(cases)) as advance:
            for case in cases:
                if enough and failures and sum(map(self.size, [*failures, case])) > enough:
                    break
                try:
                    outputs = runner.run(self.feed(case, graph)).outputs
                except RunRefused as refusal:
                    raise StepError(f"case {case!r}: {refusal}") from refusal
                comparison = self.judge.compare(case, outputs)
                checks = worst_of([*checks, *comparison.checks])
                if not comparison.passed:
                    failures[case] = comparison.checks
                advance(1)
        return checks, failures


def locate_node(
    step: Step,
    graph_path: Path,
    baseline_path: Path,
    reference_path: Path,
    limits_of: Callable[[str], Limits],
    precision: str | None,
    options: RunOptions,
    logits: Collection[str] | None = None,
    exclude: Collection[str] = (),
) -> None:
    step.subject["model"] = graph_path.name
    step.fields.update(culprits=[], ranking=[])
    graph, baseline = (open_graph(step, path) for path in (graph_path, baseline_path))
    _refuse_unlike(graph, baseline)
    reference = open_reference(step, reference_path, graph, exclude)
    if reference.unmatched:
        raise StepError(
            f"{reference_path} has {reference.unmatched[0]!r}, which {graph_path} lacks. No node "
            "can be blamed for that: export it again, or leave the tensor out with --exclude."
        )
    identity = runtime_identity("onnx")
    step.env.update(packages={identity["runtime"]: identity["version"]}, threads=options.threads)
    cache = step.root / "cache"
    cache.mkdir(parents=True, exist_ok=True)
    work = Path(step.hold(tempfile.TemporaryDirectory(prefix="locate-", dir=cache)))
    networks = load_networks(graph_path, baseline_path, work)

    limits = limits_of(precision or inferred_precision(graph, networks[0]))
    gates = _Gates(Judge(graph, reference, limits, logits))
    step.subject["precision"] = limits.precision
    step.fields["gates"] = {**asdict(limits), "logits": gates.judge.logits}
    log = step.log("locate_fault.runtime.log")

    checks, failures = gates.run("baseline", Runner(baseline, options, log), baseline, enough=1)
    if failures:
        raise StepError(
            f"the baseline {baseline_path} itself fails the {limits.precision} gates: "
            f"{Control.judged('', checks).detail}. Give a baseline that passes `make check`."
        )
    runner = Runner(graph, options, log)
    checks, failures = gates.run("graph", runner, enough=_FIRST_PROBE_VALUES)
    if failures:
        step.controls.append(Control.judged("the graph with no repair", checks))
        checks = _prove(step, gates, networks, list(failures), options, work, log)
    else:
        step.message_on_pass = f"nothing diverges: the graph holds the {limits.precision} gates"
        if limits.precision == "fp16":
            step.notes.append(FP16_LEFT_OPEN)
        if not precision:
            step.notes.append("The precision was inferred from the graph. PRECISION= sets another.")
    step.checks += checks
    step.rows = Rows(len(reference.cases), len(reference.cases))


def _refuse_unlike(graph: Graph, baseline: Graph) -> None:
    for one in (graph, baseline):
        if one.format != "onnx":
            raise StepError(
                f"{one.path} is no ONNX graph. For a row graph, leave BASELINE out: its layers "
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
    step: Step,
    gates: _Gates,
    networks: tuple[Network, Network],
    probes: list[str],
    options: RunOptions,
    work: Path,
    log: Path,
) -> list[Check]:
    """Search on a few failing cases, then judge all. A case that still fails joins the few."""
    enough = _FIRST_PROBE_VALUES
    while True:
        feeds = {case: gates.feed(case) for case in probes}
        with Lineup(*networks, list(feeds.values()), options, work, log) as lineup:
            ranking = lineup.rank()
            step.fields["ranking"] = [asdict(suspect) for suspect in ranking]
            holds = partial(_holds, gates.judge, lineup, feeds)
            names = fewest_repairs([s.name for s in ranking], list(lineup.regions), holds)
        if names is None:
            raise _not_pinned(ranking, "no choice of repairs makes the gates hold")
        regions = [region for name in names for region in lineup.regions[name]]
        enough *= 4
        runner = load_repaired(lineup.cut, regions, options, work, log)
        checks, failures = gates.run("repaired", runner, enough=enough)
        if not failures:
            break
        if failures.keys() <= set(probes):
            failed = Control.judged("", checks).detail
            raise _not_pinned(ranking, f"with {', '.join(names)} repaired, {failed}")
        probes = list(dict.fromkeys([*probes, *failures]))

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
    return checks


def _holds(
    judge: Judge, lineup: Lineup, feeds: dict[str, Arrays], repaired: frozenset[str]
) -> bool:
    return all(
        judge.compare(case, lineup.board.run(feed, repaired).outputs).passed
        for case, feed in feeds.items()
    )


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
            own = (
                "overflows fp16" if suspect.overflows else f"own SNR {suspect.local_snr_db:.1f} dB"
            )
            reach = suspect.output_snr_db
            say(
                f"  {'CULPRIT' if suspect.name in culprits else 'suspect'}  {suspect.name}: "
                + own
                + ("" if reach is None else f", at the output {reach:.1f} dB")
                + (
                    f"; repaired as one of {count} nodes"
                    if (count := len(suspect.nodes)) > 1
                    else ""
                )
            )
