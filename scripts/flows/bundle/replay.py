"""Run a bundle's example on this host, and compare its outputs with the report's sample."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from edgeproof.backends.options import RunOptions
from edgeproof.check import placement
from edgeproof.compare import metrics
from edgeproof.compare.reference import ONLY_CASE, Reference
from edgeproof.errors import StepError
from edgeproof.graphs import Graph
from edgeproof.running.example import FEWEST_SAMPLED, broken_values, made_up, sample_of
from edgeproof.running.feeds import feed_for
from edgeproof.running.runner import Runner
from edgeproof.steps.gates import Check
from edgeproof.steps.step import Step
from edgeproof.storage.arrays import ArrayFile, Arrays
from edgeproof.storage.strict_json import field


def _recorded_broken(recorded: Any) -> Any:
    return recorded.get("nonfinite", 0) if isinstance(recorded, dict) else 0


def replay(
    step: Step,
    graph: Graph,
    inputs: Path | None,
    example: Any,
    source: Path,
    log: Path,
    options: RunOptions,
) -> None:
    """Run `inputs` on this host. With no `example`, the outputs need only be numbers.

    With a KV cache's layout among the options, the inputs are a list of calls. With no `inputs`,
    they are made up as the example says.
    """
    if example and options.on_cpu:
        config = field(example, "session_config", dict, source)
        options = replace(options, session_config={**config, **options.session_config})
    if not inputs:
        feed = made_up(field(example, "inputs", dict, source))
    else:
        with ArrayFile(inputs) as arrays:
            feed = {n: arrays[n] for n in arrays.names} if options.decoder else _feed(graph, arrays)
    with Runner(graph, options, log) as runner:
        outputs = runner.run(feed).outputs
    if not options.on_cpu:
        placement.judge(step, graph, options, [runner.facts])
    step.checks += _compared(outputs, example, source)


def _compared(outputs: Arrays, example: Any, source: Path) -> list[Check]:
    known = field(example, "outputs", dict, source) if example else {}
    # The probe may have found some to be right: a cost of +inf, or anything in the padding.
    floats = {name: values for name, values in outputs.items() if values.dtype.kind == "f"}
    broken = sum(
        broken_values(values) != _recorded_broken(known.get(name))
        for name, values in floats.items()
    )
    checks = [Check("replay_nonfinite_values", broken, "==", 0)]
    for name, recorded in known.items():
        shape = list(outputs[name].shape) if name in outputs else None
        checks.append(Check("replay_shape", shape, "==", field(recorded, "shape", list, source)))
        if checks[-1].passed:
            expected = _recorded_sample(recorded, source)
            got = sample_of(outputs[name], len(expected))
            masked = np.isnan(expected) & ~np.isfinite(got)  # JSON holds these as null
            snr = metrics.snr_db(expected[~masked], got[~masked])
            limit = field(example, "min_snr_db", float, source)
            checks.append(Check("replay_snr_db", snr, ">=", limit, f"output {name}"))
    return checks


def _feed(graph: Graph, arrays: ArrayFile) -> Arrays:
    names = [name for name, t in graph.inputs.items() if not t.optional or name in arrays.names]
    if set(arrays.names) != set(names):
        raise StepError(f"{arrays.path} must hold just {', '.join(names)}. Make the bundle again.")
    return feed_for(graph, Reference(arrays, {name: name for name in names}, {}), ONLY_CASE)


def _recorded_sample(recorded: dict[str, Any], source: Path) -> np.ndarray:
    values = field(recorded, "sample", list, source)
    size = int(np.prod(recorded["shape"]))
    is_complete = min(size, FEWEST_SAMPLED) <= len(values) <= size
    if not is_complete or not all(v is None or type(v) is float for v in values):
        raise StepError(f"{source}: the example's sample is damaged. Run the probe again.")
    return np.array(values, np.float64)
