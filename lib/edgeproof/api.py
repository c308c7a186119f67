"""The two calls for users' own Python: record a reference, and check a graph from a test."""

import inspect
import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from edgeproof import machine
from edgeproof.backends.options import RunOptions
from edgeproof.backends.processors import CPU_PROVIDER, short_name
from edgeproof.check.graph_check import check_graph
from edgeproof.compare.cases import OutputOptions
from edgeproof.compare.limits import FLAGS, Limits
from edgeproof.errors import nearest
from edgeproof.recording.recorder import Recorder
from edgeproof.recording.unseen import unseen_of
from edgeproof.recording.writing import FLOAT64_CASES, ReferenceWriter
from edgeproof.running.loop import open_graph
from edgeproof.running.references import open_reference
from edgeproof.steps.step import Step
from edgeproof.storage import strict_json
from edgeproof.storage.folders import Origin, report_in

StrPath = str | os.PathLike[str]


def record_reference(
    module: Any,
    cases: Mapping[str, Any] | Sequence[Any],
    path: StrPath,
    *,
    input_names: Sequence[str] | None = None,
    output_names: Sequence[str] | None = None,
    meanings: Mapping[str, Any] | None = None,
    float64: int = FLOAT64_CASES,
    keep_model: bool = True,
) -> Path:
    """Run a torch module in eval mode on each case, and write the reference .npz.

    A case is a dict of keyword tensors, a tuple of positional ones, or one tensor. `cases` is a
    list of them, or a dict by name. The names must be the graph's; by default inputs are named as
    in `forward`, and outputs by their dict keys or as `output_0`, `output_1` and so on.

    `meanings` says what outputs stand for, as in `{"y": "logits,axis=1"}`. `float64` cases also run
    in that type, to show the reference's own rounding; that needs memory for the doubled weights.

    With `keep_model`, `<name>.model.safetensors` beside it gets the module's weights and a trace of
    its submodules, by which a quantized graph is proven and a fault is located. `<name>.unseen.npz`
    gets cases of other sizes, and the module's stream on its own state if it has one.
    """
    named = cases if isinstance(cases, Mapping) else dict(enumerate(cases))
    recorder = Recorder(module, input_names, output_names, meanings)
    writer = ReferenceWriter(recorder, named, float64)
    if keep_model:
        writer.keep = module
        writer.last = lambda: unseen_of(recorder, named).write(recorder, Path(path))
    writer.write(Path(path))
    return Path(path)


def assert_graph_matches(
    graph: StrPath,
    reference: StrPath,
    *,
    precision: str = "fp32",
    provider: str = CPU_PROVIDER,
    logits: Collection[str] | None = None,
    exclude: Collection[str] = (),
    root: StrPath = ".",
    meanings: Mapping[str, Any] | None = None,
    rename: Mapping[str, str] | None = None,
    provider_options: Mapping[str, object] | None = None,
    session_options: Mapping[str, object] | None = None,
    fp16_on_cpu: bool = False,
    tuned: bool = False,
    sizes: Mapping[str, str] | None = None,
    state: Mapping[str, str] | None = None,
    **limits: float,
) -> dict[str, Any]:
    """What `check_graph.py` does. Returns the report on a pass; otherwise raises AssertionError.

    `limits` overrides gates by their flags' names, such as `min_row_snr_db=60`.
    """
    __tracebackhide__ = True  # pytest shows the caller's line
    known = [*inspect.signature(assert_graph_matches).parameters][:-1] + list(FLAGS)
    if unknown := [name for name in limits if name not in known]:
        hint = nearest(unknown[0], known)
        raise TypeError(f"assert_graph_matches() has no argument {unknown[0]!r}.{hint}")
    gates = replace(Limits.of(precision, **limits), tuned=tuned)
    own, session = (
        {k: str(v) for k, v in (x or {}).items()} for x in (provider_options, session_options)
    )
    threads = machine.default_threads(4)
    options = RunOptions(threads, provider, session_config=session, provider_options=own)
    outputs = OutputOptions(logits, exclude, meanings or {}, rename or {}, sizes or {}, state or {})
    folder = Origin.of_graph(Path(graph), Path(root)).folder(Path(root))
    report = report_in(folder, f"check_{precision}", short_name(provider))
    with Step("check_graph", report, Path(root)) as step:
        opened = open_graph(step, Path(graph))
        cases = open_reference(step, Path(reference), opened, outputs)
        check_graph(step, opened, cases, gates, options, outputs=outputs, fp16_on_cpu=fp16_on_cpu)
    if step.verdict == "incomplete":  # with no deadline, that is Ctrl-C
        raise KeyboardInterrupt
    if step.verdict != "pass":
        raise AssertionError(f"{step.verdict}: {step.message} [{report}]\n{step.opening}".strip())
    return strict_json.plain(step.document())
