"""The flags that say what a reference holds, which recording and checking must agree on."""

import argparse
from contextlib import suppress
from pathlib import Path

from edgeproof import flags
from edgeproof.backends.options import processor_name
from edgeproof.backends.registry import backend_of, read_decoder
from edgeproof.errors import StepError
from edgeproof.steps import files
from edgeproof.storage.folders import Origin, report_in
from flows.decode.reference import is_our_export
from flows.models import DEFAULT_MODEL


def add_reference_flags(to: argparse.ArgumentParser) -> None:
    group = to.add_argument_group("the reference")
    group.add_argument("--model", help=f"a hub id or a folder (default: {DEFAULT_MODEL})")
    group.add_argument(
        "--inputs", "--records", dest="records", type=files.read, help="chats or texts"
    )
    group.add_argument(
        "--context", type=flags.positive, help="tokens (default: a fixed cache's, or at most 2048)"
    )
    group.add_argument(
        "--steps", type=flags.positive, help="of those, how many are decoded singly (default: 512)"
    )
    flags.add_text_column(to)
    flags.add_name(to)


def report_path(args: argparse.Namespace) -> Path:
    """In the model's folder for our own export, and else in the graph's."""
    if args.report:
        return Path(args.report)
    runtime, precision = "unknown", args.precision or "unknown"
    with suppress(StepError, OSError):  # the step itself will say so
        runtime = backend_of(args.graph).name
        precision = args.precision or read_decoder(args.graph).graph.inferred_precision
    origin = Origin.of_graph(args.graph, args.root)
    if is_our_export(args.graph, args.root):
        origin = Origin.of_model(args.model or DEFAULT_MODEL, args.root)
    folder = origin.folder(args.root, args.name)
    return report_in(folder, f"decode_{runtime}_{precision}", processor_name(args))
