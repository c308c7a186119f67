"""Check a graph with a KV cache: its cache, then its weights, then its package."""

import time
from argparse import Namespace
from dataclasses import asdict, replace
from typing import Any

from edgeproof import machine
from edgeproof.backends.options import RunOptions
from edgeproof.backends.registry import backend_of, read_decoder
from edgeproof.check import graph_check, placement
from edgeproof.check.next_command import locate_command
from edgeproof.check.placement import profile_on_cpu
from edgeproof.check.reporting import name_precision
from edgeproof.compare.limits import BUDGET_FLAGS, Budget, Limits
from edgeproof.console import excerpt
from edgeproof.errors import StepError
from edgeproof.graphs.kv_cache import Decoder
from edgeproof.running.loop import CheckLoop
from edgeproof.running.workers import Schedule
from edgeproof.steps.findings import AGREEING, Finding
from edgeproof.steps.step import Step
from edgeproof.storage.arrays import ArrayFile
from flows.decode import answers, recording, weights
from flows.decode.cache import check_cache, check_levels
from flows.decode.package import PackageFindings, check_package
from flows.decode.reference import DecodeReference, Plan, is_our_export
from flows.figures.token_figures import told
from flows.models import DEFAULT_MODEL
from flows.references import recorded

_SHOWN_CHARACTERS = 110


def check_decode(step: Step, flags: Namespace) -> None:
    decoder = _open_decoder(step, flags)
    graph = decoder.graph
    precision = name_precision(step, graph, flags.precision)
    reference = _open_reference(step, flags, decoder)
    limits = replace(Limits.of(precision, max_excess=flags.max_excess), tuned=flags.tuned)
    judge, work = weights.judge_for(reference, limits), weights.TokenWork(graph, reference)
    graph_check.begin(step, judge, work)
    model = flags.model or reference.model
    step.next_on_failure = locate_command(graph, None, precision, None, MODEL=model)
    step.fields["layout"] = decoder.layout.describe()
    budget = _state_budget(step, flags, precision)

    schedule, started = Schedule.from_flags(flags), time.monotonic()
    threads = flags.threads or machine.default_threads(4)
    shipped = backend_of(graph).fit(RunOptions.from_flags(flags, threads))
    shipped = replace(shipped, decoder=decoder.layout.describe())
    for_the_cache = replace(shipped, float_activations=backend_of(graph).ranges_span_tokens)
    with CheckLoop(step, graph, for_the_cache, schedule) as loop:
        if not _cache_holds(step, loop, decoder, reference, shipped):
            return

    with CheckLoop(step, graph, shipped, schedule.after(time.monotonic() - started)) as loop:
        if not _levels_hold(step, loop, decoder, reference):
            return
        answered = answers.answer(loop, reference)
        skips_fp16 = flags.fp16_on_cpu or bool(decoder.layout.prefill_file)
        result = graph_check.run_and_judge(step, loop, judge, work, skips_fp16)
        is_tuned = precision == "int4" and flags.records and is_our_export(flags.graph, step.root)
        step.fields |= weights.measure_tokens(loop, work, result.examined, budget, bool(is_tuned))
    sessions = graph_check.finish(step, loop, result, lambda: profile_on_cpu(step, loop, work))
    step.fields["gates"]["max_drop"] = budget.max_drop
    step.fields["chats"] = any(prompt.messages for prompt in reference.prompts)

    package = check_package(step, decoder, reference, answered, threads, schedule.time_limit_s)
    _add_package(step, package, shipped.emulate)
    step.fields["answers"] = [
        {**answer, "engine": package.texts.get(answer["id"])}
        for answer in answers.describe(answered, reference)
    ]
    step.fields["speed"] = answers.speed(answered, sessions)
    step.told += _summary(step.measured(step.fields), step.placement or {})


def _state_budget(step: Step, flags: Namespace, precision: str) -> Budget:
    budget = Budget.from_flags(precision, flags)
    stated = {name: getattr(flags, name) for name in (*BUDGET_FLAGS, "max_drop")}
    given = {name: limit for name, limit in stated.items() if limit is not None}
    step.fields.update(budget=asdict(budget), budget_given=given)
    return budget


def _add_package(step: Step, package: PackageFindings, emulated_cpu: str | None) -> None:
    step.checks += package.checks
    step.unchecked += package.unchecked
    step.fields.update(not_checked=step.unchecked, engine=package.engine or None)
    wrong = [check for check in package.checks if not check.passed]
    if wrong and step.finding in AGREEING:
        step.finding = Finding.PACKAGE
        step.conclusion = (
            f"The graph passes, but its package is wrong ({wrong[0].name}: {wrong[0].detail})"
        )
    if emulated_cpu and package.engine:
        step.notes.append(f"The engine ran on this machine's own CPU, not on {emulated_cpu}.")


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
        if is_our_export(flags.graph, step.root):
            step.subject |= plan.source.subject(step)
        recording.record_if_missing(step, plan)
        path = plan.path
    step.input(path)
    reference = DecodeReference(step.hold(ArrayFile(path)))
    model = flags.model or (None if flags.reference else DEFAULT_MODEL)
    reference.weight_files = recorded.weight_files(
        step, model, reference if flags.reference else None
    )
    step.subject["model"] = reference.model
    step.fields.update(checkpoint_revision=reference.revision, context=reference.context)
    if decoder.layout.takes_embeddings and not reference.has_embeddings:
        raise StepError(
            f"{decoder.graph.path} takes embeddings, and {path} holds none. Record it for this "
            "graph, with record_decode.py --graph."
        )
    reference.gives_embeddings = decoder.layout.takes_embeddings
    step.unchecked += reference.about.get("left_out", [])
    most = decoder.positions if decoder.layout.wraps else decoder.layout.slots or decoder.positions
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
        _blame_the_cache(step, found.fault)
    return found.passed


def _levels_hold(step: Step, loop: CheckLoop, decoder: Decoder, reference: DecodeReference) -> bool:
    step.checks += (checks := check_levels(loop, decoder, reference))
    if failed := next((check for check in checks if not check.passed), None):
        how = "waste most of" if failed.name == "cache_range_used" else "clip"
        cause = f"the scales of {failed.detail} {how} its range; calibrate them on real texts"
        _blame_the_cache(step, f"A bug in the quantized cache: {cause}")
    return not failed


def _blame_the_cache(step: Step, sentence: str) -> None:
    step.finding, step.conclusion, step.next_on_failure = Finding.BUG, sentence, ""
    step.notes.append("The weights and the package are not checked until the cache is right.")


def _summary(fields: dict[str, Any], placed: dict[str, Any]) -> list[str]:
    share = placed.get("node_share")
    on = str(placed.get("target")) + (f" ({share:.0%} of the nodes)" if share is not None else "")
    headings = {"against_transformers": "Against transformers", "speed": f"On {on}"}
    said = {words: told(key, fields.get(key)) for key, words in headings.items()}
    lines = [f"{words}: {figures}." for words, figures in said.items() if figures]
    for answer in fields["answers"]:
        sides = (
            {"both": answer["graph"]}
            if answer["same"]
            else {k: answer[k] for k in ("transformers", "graph")}
        )
        lines.append(f"> {excerpt(answer['prompt'], _SHOWN_CHARACTERS)}")
        lines += [f"  {s + ':':13} {excerpt(text, _SHOWN_CHARACTERS)}" for s, text in sides.items()]
    return lines
