"""The command that a user types after a failed check."""

import shlex
from pathlib import Path

from edgeproof.backends.options import RunOptions
from edgeproof.backends.processors import short_name
from edgeproof.compare.cases import OutputOptions
from edgeproof.compare.reference import about_file
from edgeproof.graphs import Graph
from edgeproof.graphs.kv_cache import has_cache


def locate_command(
    graph: Graph,
    reference: Path | None,
    precision: str,
    outputs: OutputOptions | None,
    baseline: Path | None = None,
    **more: object,
) -> str:
    """The command that finds the place of the fault, ready to paste. `more` are its variables."""
    variables = {"GRAPH": graph.path, "BASELINE": baseline, "REFERENCE": reference, **more}
    variables["PRECISION"] = precision
    if not (baseline or more.get("MODEL") or (reference and about_file(reference).get("weights"))):
        variables["MODEL"] = "<its model>"
    flags = outputs.as_flags() if outputs else []
    if graph.other_signatures and not has_cache(graph):
        flags.append(f"--signature={graph.signature}")
    variables["ARGS"] = shlex.join(flags)
    words = (f"{name}={shlex.quote(str(value))}" for name, value in variables.items() if value)
    return f"make locate {' '.join(words)}"


def on_the_same_processor(options: RunOptions) -> str:
    """Further words for that command."""
    if options.is_this_cpu:
        return ""
    if options.emulate:
        return f" EMULATE={shlex.quote(options.emulate)}"
    pairs = shlex.join(f"{key}={value}" for key, value in options.provider_options.items())
    more = f" PROVIDER_OPTIONS={shlex.quote(pairs)}" if pairs else ""
    return f" PROVIDER={shlex.quote(short_name(options.provider))}{more}"
