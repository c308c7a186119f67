"""The charts and figures that a report has data for. Each flow has its own top-level keys."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np

from edgeproof.compare import budget
from edgeproof.steps.report import number
from flows.figures import table
from flows.figures.token_figures import told
from flows.figures.variants import Variant
from flows.page import pictures, plots
from flows.page.plots import Plot
from flows.page.run import Run, listing, mapping

# Where the cases are, and for each measure: its axis, the gate that limits it, and from which side.
_CASE_LISTS = ("rows", "cases", "npu_rows", "cpu_parity")
_MEASURES = {
    "worst_token_snr_db": ("worst token's SNR (dB)", "worst_token_snr_db", True),
    "worst_row_snr_db": ("worst row's SNR (dB)", "worst_row_snr_db", True),
    "snr_db": ("SNR (dB)", "worst_row_snr_db", True),
    "max_absolute_probability_difference": (
        "probability difference", "probability_difference", False,
    ),
    "relative_l2": ("relative L2 error", "relative_l2", False),
}  # fmt: skip
_MILLISECONDS = {"ms_run": 1, "seconds": 1000, "single_run_seconds": 1000, "wall_s": 1000}


def _entries(value: Any) -> list[dict[str, Any]]:
    return [entry for entry in listing(value) if isinstance(entry, dict)]


def _cases(run: Run) -> list[dict[str, Any]]:
    for key in _CASE_LISTS:
        held = run.document.get(key)
        named = [{"id": name, **mapping(case)} for name, case in mapping(held).items()]
        if cases := named or _entries(held):
            return cases
    return []


def _holders(case: dict[str, Any]) -> list[dict[str, Any]]:
    """A case has its measures itself, or for each of its outputs."""
    return [case, *map(mapping, mapping(case.get("outputs")).values())]


def _limit(run: Run, gate: str) -> float | None:
    """None for a limit that follows each place's own noise: no one line could show it."""
    by_noise = any(check.name == "excess" for check in run.checks)
    if by_noise and gate in ("worst_token_snr_db", "worst_row_snr_db"):
        return None
    return next((number(check.limit) for check in run.checks if check.name == gate), None)


def _undrawn(values: list[float | None]) -> str:
    count = values.count(None)
    return f" Not drawn, being exact, not finite or not measured: {count}." if count else ""


def charts(run: Run) -> list[Plot]:
    drawers = (
        pictures.worst_case,
        _against_noise,
        _by_position,
        _kl_by_position,
        _by_case,
        _by_layer,
        _by_module,
        _along_the_stream,
        _by_node,
        _by_operator,
    )
    return [plot for draw in (_by_variant, *drawers) for plot in draw(run)]


def variant_table(run: Run) -> list[list[str]]:
    """With its headings first; empty for any other step."""
    variants = _variants(run)
    return [list(table.HEADINGS), *table.rows(variants)] if variants else []


def _variants(run: Run) -> list[Variant]:
    return list(map(Variant.read, _entries(run.document.get("variants"))))


def _by_variant(run: Run) -> Iterator[Plot]:
    variants, points = _variants(run), []
    for variant in variants:
        speed_up = variant.cost.speed_up(variant.cost_in_fp32(variants))
        if speed_up and (agreement := number(variant.figures.get("snr_db"))):
            points.append((variant.label, speed_up, agreement, not variant.passed))
    if points:
        image = plots.labelled(points, "speed against fp32", "agreement with PyTorch (dB)")
        yield Plot("Speed against agreement", "A red cross did not pass.", image)


def _against_noise(run: Run) -> Iterator[Plot]:
    points, excess = [], []
    for place, case in enumerate(_cases(run)):
        for holder in _holders(case):
            noise, error = (number(holder.get(key)) for key in ("noise_snr_db", "snr_db"))
            if noise is not None and error is not None:
                points.append((-noise, -error, case.get("passed") is False))
                excess.append((min(noise - error, 600), str(case.get("id", place))))
    if points:
        decibels, case_id = max(excess)
        caption = (
            "A point for each output of each case. Rounding explains those near the grey line; the "
            f"red one is the limit for all together. Worst: {10 ** (decibels / 20):.3g} times, in "
            f"case {case_id}."
        )
        image = plots.against_noise(points, _limit(run, "excess"))
        yield Plot("Error against noise", caption, image)


def _by_position(run: Run) -> Iterator[Plot]:
    values = [number(value) for value in listing(run.document.get("snr_db_by_position"))]
    if measured := [(value, place) for place, value in enumerate(values) if value is not None]:
        worst, place = min(measured)
        limit = _limit(run, "worst_token_snr_db")
        image = plots.series(values, "token position", "worst SNR (dB)", limit, floor=True)
        caption = f"Worst: {worst:.4g} dB at position {place}.{_undrawn(values)}"
        yield Plot("Error by token position", caption, image)


def _kl_by_position(run: Run) -> Iterator[Plot]:
    values = [number(value) for value in listing(run.document.get("kl_by_position"))]
    if measured := [(value, place) for place, value in enumerate(values) if value is not None]:
        worst, place = max(measured)
        image = plots.series(values, "token position", "mean KL (nats)", None, floor=False)
        caption = f"From transformers. Worst: {worst:.3g} at position {place}.{_undrawn(values)}"
        yield Plot("KL divergence by position", caption, image)


def _by_case(run: Run) -> Iterator[Plot]:
    cases = _cases(run)
    for key, (axis, gate, floor) in _MEASURES.items():
        worst_of = min if floor else max
        values: list[float | None] = []
        for case in cases:
            found = [number(holder.get(key)) for holder in _holders(case)]
            values.append(worst_of((value for value in found if value is not None), default=None))
        if measured := [(value, place) for place, value in enumerate(values) if value is not None]:
            worst, place = worst_of(measured)
            image = plots.series(values, "case", axis, _limit(run, gate), floor)
            caption = f"Worst: {worst:.4g} in case {cases[place].get('id', place)}."
            yield Plot("Error by case", caption + _undrawn(values), image)
            return


def _by_layer(run: Run) -> Iterator[Plot]:
    layers = _entries(run.document.get("layers"))
    values = [number(layer.get("worst_token_snr_db")) for layer in layers]
    if any(value is not None for value in values):
        image = plots.series(values, "layer", "worst token's SNR (dB)", None, floor=True)
        drawn, worst, position = map(run.document.get, ("layers_of_record", "record", "position"))
        caption = f"Record {drawn}. The worst is {worst}, at token {position}.{_undrawn(values)}"
        yield Plot("Error by layer", caption, image)


def _by_module(run: Run) -> Iterator[Plot]:
    values = [number(tap.get("snr_db")) for tap in _entries(run.document.get("along_modules"))]
    if values:
        limit, x_label = number(run.document.get("least_snr_db")), "PyTorch's tensors, in order"
        image = plots.series(values, x_label, "SNR of the graph's nearest (dB)", limit, floor=True)
        modules = ", ".join(map(str, listing(run.document.get("modules")))) or "none"
        caption = f"First to differ: {modules}. A lone low point is a tensor that was fused away."
        yield Plot("Error along the modules", caption, image)


def _along_the_stream(run: Run) -> Iterator[Plot]:
    stream = mapping(run.document.get("stream"))
    if values := list(map(number, listing(stream.get("snr_db")))):
        image = plots.series(values, "time", "SNR of the worst output (dB)", None, floor=True)
        yield Plot(
            "Error along the stream", f"{stream.get('steps')} steps, on its own state.", image
        )


def _by_node(run: Run) -> Iterator[Plot]:
    culprits = listing(run.document.get("culprits"))
    entries = [
        (str(suspect.get("name")), reach, suspect.get("name") in culprits)
        for suspect in _entries(run.document.get("ranking"))
        if (reach := number(suspect.get("output_snr_db"))) is not None
    ]
    if entries:
        caption = "The output's SNR with that node alone unrepaired. Lower is worse; red is proven."
        yield Plot("Error by node", caption, plots.bars(entries, "SNR at the output (dB)"))


def _by_operator(run: Run) -> Iterator[Plot]:
    placement = mapping(run.block.get("placement"))
    runs = max(number(placement.get("runs")) or 1, 1)
    entries = [
        (f"{operator}, {_short(name)}", count / runs, name != placement.get("target"))
        for name, provider in mapping(placement.get("providers")).items()
        for operator, events in mapping(mapping(provider).get("operators")).items()
        if (count := number(events))
    ]
    if entries:
        entries.sort(key=lambda entry: (not entry[2], -entry[1]))
        caption = f"Operators not on the target come first, in red. {len(entries)} kinds in all."
        yield Plot("Placement by operator", caption, plots.bars(entries, "nodes in a run"))


def _short(provider: object) -> str:
    return str(provider).removesuffix("ExecutionProvider")


def facts(run: Run) -> Iterator[tuple[str, str]]:
    """Cases, placement, latency and the machine, as (heading, text)."""
    block = run.block
    if rows := mapping(block.get("rows")):
        yield "Cases", f"{rows.get('done')} of {rows.get('expected')}"
    if skipped := listing(rows.get("skipped")):
        yield "Skipped, not checked", ", ".join(map(str, skipped))
    if placement := mapping(block.get("placement")):
        shares = [
            f"{share:.0%} of the {word}"
            for key, word in (("node", "nodes"), ("work", "arithmetic"), ("time", "time"))
            if (share := number(placement.get(f"{key}_share"))) is not None
        ]
        yield "Placement", ", ".join([_short(placement.get("target")), *shares])
    if left := listing(placement.get("left_to_cpu")):
        yield "Left to the CPU", ", ".join(map(str, left))
    if hardware := run.document.get("hardware"):
        yield "Hardware", str(hardware)
    with suppress(KeyError, TypeError, ValueError):
        yield "Score", budget.told(run.document["scores"])
    yield from _decoding(run) if run.step in ("check_decode", "check_whole") else _latency(run)
    if env := mapping(block.get("env")):
        packages = [f"{name} {version}" for name, version in mapping(env.get("packages")).items()]
        system = f"{env.get('os')}, {mapping(env.get('cpu')).get('machine')}"
        yield "Machine", system + (f", {env['threads']} threads" if env.get("threads") else "")
        yield "Versions", ", ".join([f"Python {env.get('python')}", *packages])
    for note in listing(block.get("notes")):
        yield "Note", str(note)


def _latency(run: Run) -> Iterator[tuple[str, str]]:
    timed = mapping(run.document.get("latency_ms"))
    for where, figures in timed.items():
        p50, p95, runs = (number(mapping(figures).get(key)) for key in ("p50", "p95", "runs"))
        if p50 is not None and p95 is not None and runs:
            yield f"Latency, {where}", f"p50 {p50:.4g} ms, p95 {p95:.4g} ms, over {runs:g} runs"
    times = [
        value * factor
        for case in _cases(run)
        for key, factor in _MILLISECONDS.items()
        if (value := number(case.get(key))) is not None
    ]
    if times and not timed:
        spread = f"median {np.median(times):.4g} ms, longest {max(times):.4g} ms"
        yield "Latency", f"{spread}, over {len(times)} cases run once each: no benchmark"


def _decoding(run: Run) -> Iterator[tuple[str, str]]:
    for heading, key in (("Against transformers", "against_transformers"), ("Speed", "speed")):
        if line := told(key, run.document.get(key)):
            yield heading, line
    sides = {"transformers": "PyTorch says", "graph": "The graph says", "engine": "The engine says"}
    for answer in _entries(run.document.get("answers")):
        for key, heading in {"prompt": "Prompt", **sides}.items():
            if answer.get(key) is not None:
                yield heading, str(answer[key])
