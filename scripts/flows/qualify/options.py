"""The flags that export_model.py and qualify_model.py share."""

import argparse

from edgeproof import flags
from edgeproof.backends.registry import BACKENDS
from edgeproof.steps import files
from edgeproof.storage.folders import Origin
from flows.qualify.folder import Folder

DEFAULT_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
FIXED_LENGTH = 128


def add_model_flags(to: argparse.ArgumentParser) -> None:
    to.add_argument(
        "--model",
        type=files.model,
        default=DEFAULT_MODEL,
        help="a hub id, a folder or FILE.py:FUNC",
    )
    to.add_argument("--runtime", choices=list(BACKENDS), default="onnx")
    to.add_argument(
        "--inputs", type=files.read, help="texts, pairs, or a folder of images or audio"
    )
    to.add_argument(
        "--length", type=flags.positive, help=f"tokens of a fixed shape (default: {FIXED_LENGTH})"
    )
    flags.add_text_column(to)
    flags.add_name(to)


def folder_of(args: argparse.Namespace, place: str) -> Folder:
    model = Origin.of_model(args.model, args.root).folder(args.root, args.name)
    return Folder(model, args.runtime, place)


def named_variants(flags: argparse.Namespace) -> set[str]:
    """Those that the user asked for, and that must therefore be bundled."""
    named = set(flags.variant or ())
    if flags.int8_recipe or (flags.integer_only and "a16w8" not in named):
        named.add("int8")
    return named
