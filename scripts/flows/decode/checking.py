"""Check a graph with a KV cache: its cache, then its weights, then its package."""

import time
from argparse import Namespace
from dataclasses import asdict, replace
from typing import Any

from edgeproof import machine
from edgeproof.compare.precision import BUDGET_FLAGS, Budget, Limits
from edgeproof.errors import Incomplete, StepError
from edgeproof.graphs.kv_cache import Decoder, read_decoder
from edgeproof.running import placement
from edgeproof.running.conclusion import conclude, name_precision
from edgeproof.running.fp16_check import check_in_fp16
from edgeproof.running.graph_check import case_fields
from edgeproof.running.loop import CheckLoop
from edgeproof.running.replay import describe_example
from edgeproof.running.workers import Run, Schedule
from edgeproof.runtimes.options import RunOptions
from edgeproof.steps.report import CaseCount
from edgeproof.steps.step import Step
from edgeproof.storage.arrays import ArrayFile
from edgeproof.storage.keys import content_key
from edgeproof.storage.store import CaseKey
from flows.decode import answers, recording, weights
from flows.decode.cache import check_cache
from flows.decode.package import check_package
from flows.decode.reference import DecodeReference, Plan
from flows.models.token_figures import told

_SHOWN_CHARACTERS = 110


def check_decode(step: Step, flags: Namespace) -> None:
    decoder = _open_decoder(step, flags)
    graph = decoder.graph
    precision = name_precision(step, graph, flags.precision)
    reference = _open_reference(step, flags, decoder)
    limits, budget = (
        Limits.of(precision, max_excess=flags.max_excess),
        Budget.from_flags(precision, flags),
    )
    step.fields.update(
        graph=graph.describe(), layout=decoder.layout.describe(), budget=asdict(budget)
    )
    given = {name: getattr(flags, name) for name in BUDGET_FLAGS}
    step.fields["budget_given"] = {
        name: limit for name, limit in given.items() if limit is not None
    }
    step.count = CaseCount(len(reference.cases), 0)
    schedule, started = Schedule.from_flags(flags), time.monotonic()
    threads = flags.threads or machine.default_threads(4)
    shipped = RunOptions.from_flags(flags, threads).fitted_to(graph.format)
    shipped = replace(shipped, decoder=decoder.layout.describe())

    with CheckLoop(
        step, graph, replace(shipped, float_activations=graph.format == "onnx"), schedule
    ) as loop:
        if not _cache_holds(step, loop, decoder, reference, shipped):
            return
    if schedule.deadline_s:  # what is left of it; a first run is always made
        schedule = replace(
            schedule, deadline_s=max(schedule.deadline_s + started - time.monotonic(), 1e-9)
        )
    judge = weights.judge_for(reference, limits)
    with CheckLoop(step, graph, shipped, schedule) as loop:
        step.fields["example"] = _example(loop, reference, limits)
        answered = answers.answer(loop, reference)
        found, figures = weights.check_weights(loop, graph, judge, reference, budget)
        if shipped.on_cpu:
            skip = flags.fp16_on_cpu or bool(decoder.layout.prefill_file)
            check_in_fp16(step, loop, judge, weights.TokenWork(graph, reference), found, skip)
    step.count.done = len(found.entries)
    step.fields.update(figures, cases=case_fields(found))
    step.fields["gates"] = judge.describe(found.whole.checks)
    conclude(step, graph, judge, found, shipped.target(graph.format))

    sessions = [
        loop.store.session(n) for n in sorted({e["session"] for e in found.entries.values()})
    ]
    placement.judge(step, graph, shipped, sessions)
    package = check_package(step, decoder, reference, answered, threads, schedule.time_limit_s)
    step.checks += package.checks
    step.unchecked += package.unchecked
    step.fields["not_checked"] = step.unchecked
    if step.finding == "same" and (
        wrong := [check for check in package.checks if not check.passed]
    ):
        step.finding = "package"
        step.conclusion = f"A sound graph in a wrong package ({wrong[0].name}: {wrong[0].detail})"
    shown = [
        {**a, "engine": package.texts.get(a["id"])} for a in answers.describe(answered, reference)
    ]
    step.fields.update(
        answers=shown, engine=package.engine or None, speed=answers.speed(answered, sessions)
    )
    step.told += _summary(step.fields, step.placement or {})


def _open_decoder(step: Step, flags: Namespace) -> Decoder:
    if not flags.graph.is_dir():
        step.input(flags.graph)
    decoder = read_decoder(flags.graph)
    for file in decoder.files:
        step.input(file)
    step.unchecked += decoder.unchecked
    return decoder


def _open_reference(step: Step, flags: Namespace, decoder: Decoder) -> DecodeReference:
    if not (path := flags.reference):
        plan = Plan.of(flags, decoder)
        step.subject["model"] = plan.source.name
        recording.record_if_missing(step, plan)
        path = plan.path
    step.input(path)
    reference = DecodeReference(step.hold(ArrayFile(path)))
    step.subject["model"] = reference.model
    step.fields.update(checkpoint_revision=reference.revision, context=reference.context)
    most = decoder.layout.slots or decoder.positions
    if most and reference.context > most:
        raise StepError(
            f"{path} goes to {reference.context} tokens, and {decoder.graph.path} to {most}. "
            "Record it for this graph, with record_decode.py --graph."
        )
    if reference.context < (decoder.layout.slots or 0):
        step.unchecked.append(f"the cache's slots past {reference.context} of {most}")
    decoded = sum(end - start for start, end in reference.windows)
    step.notes.append(
        f"The context was checked to {reference.context} tokens, of which {decoded} were decoded "
        "one at a time; --context and --steps set these."
    )
    if reference.cut:
        step.notes.append(f"Cut to fit the context: {', '.join(reference.cut[:8])}.")
    return reference


def _cache_holds(
    step: Step, loop: CheckLoop, decoder: Decoder, reference: DecodeReference, options: RunOptions
) -> bool:
    found = check_cache(loop, decoder, reference)
    step.checks += found.checks
    step.controls += found.controls
    step.fields["cache"] = {
        "scenarios": found.scenarios,
        "first_difference": found.first_difference,
    }
    if not options.on_cpu:
        placement.judge(step, decoder.graph, options, found.sessions)
    if not found.passed:
        where = next(
            f"in the logits ({check.detail})" for check in found.checks if not check.passed
        )
        if first := found.first_difference:
            where = "first in layer {layer}, tensor {tensor}, at slot {slot} ({scenario})".format(
                **first
            )
        step.finding = "bug"
        step.conclusion = (
            f"A bug in the cache: decoding differs from the graph's own prefill, {where}"
        )
        step.notes.append("The weights and the package are not checked until the cache is right.")
    return found.passed


def _example(loop: CheckLoop, reference: DecodeReference, limits: Limits) -> dict[str, Any]:
    """A first prompt, by which a bundle is replayed. It also warms the graph up for the timings."""
    feed = answers.prompt_feed(reference.prompts[0])
    run = Run([CaseKey("example", content_key(feed=feed))], feed.copy)
    loop.run([run] if loop.missing(run.keys) else [], "")
    if not (outputs := loop.store.read(run.keys[0])):
        raise Incomplete("the weights are still to be checked. Run it again to go on.")
    sample = {"log_probs": outputs["log_probs"]}
    return {**describe_example("example", sample, limits.min_row_snr_db, {}), "feed": feed}


def _summary(fields: dict[str, Any], placed: dict[str, Any]) -> list[str]:
    share = placed.get("node_share")
    on = str(placed.get("target")) + (f" ({share:.0%} of the nodes)" if share is not None else "")
    headings = {"against_transformers": "Against transformers", "speed": f"On {on}"}
    lines = [
        f"{words}: {told(key, fields[key])}." for key, words in headings.items() if key in fields
    ]
    for answer in fields["answers"]:
        sides = (
            {"both": answer["graph"]}
            if answer["same"]
            else {k: answer[k] for k in ("transformers", "graph")}
        )
        lines.append(f"> {_short(answer['prompt'])}")
        lines += [f"  {side + ':':13} {_short(text)}" for side, text in sides.items()]
    return lines


def _short(text: str) -> str:
    line = " ".join(text.split())
    return line if len(line) <= _SHOWN_CHARACTERS else f"{line[:_SHOWN_CHARACTERS]}..."
