"""The flags that export_model.py and qualify_model.py share."""

import argparse

from edgeproof import flags
from edgeproof.steps import files
from flows.models.hub import folder_name
from flows.qualify.folder import SUFFIXES, Folder

FIXED_LENGTH = 128


def add_model_flags(to: argparse.ArgumentParser) -> None:
    to.add_argument("--model", type=files.model, required=True, help="a hub id or a folder")
    to.add_argument("--runtime", choices=list(SUFFIXES), default="onnx")
    to.add_argument(
        "--inputs", type=files.read, help="texts, pairs, or a folder of images or audio"
    )
    to.add_argument(
        "--length", type=flags.positive, help=f"tokens on LiteRT (default: {FIXED_LENGTH})"
    )
    flags.add_text_column(to)


def folder_of(args: argparse.Namespace) -> Folder:
    return Folder(args.root / "results" / folder_name(args.model), args.runtime)
