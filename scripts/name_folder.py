#!/usr/bin/env python3
"""Print the name of the folder under ROOT/results that belongs to a model or a graph, and mark it
as theirs. Two sources never share one."""

import os
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "lib"))

from edgeproof import flags
from edgeproof.steps import files
from edgeproof.storage.folders import Origin


def main() -> int:
    parser = flags.parser(__doc__)
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("--model")
    source.add_argument("--graph", type=files.read)
    flags.add_name(parser)
    args = parser.parse()

    if args.graph:
        origin = Origin.of_graph(args.graph, args.root)
    else:
        origin = Origin.of_model(args.model, args.root)
    sys.stdout.buffer.write(os.fsencode(origin.folder(args.root, args.name).name))
    return 0


if __name__ == "__main__":
    raise SystemExit(main())
