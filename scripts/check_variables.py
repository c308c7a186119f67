#!/usr/bin/env python3
"""Refuse a variable that is typed for Make's targets, and that none of them reads."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "lib"))

from edgeproof import flags
from edgeproof.command.targets import refuse_unread


def main() -> int:
    parser = flags.parser(__doc__)
    parser.add_argument("--targets", nargs="+", required=True)
    parser.add_argument("--typed", nargs="*", default=[], help="the variables' names")
    parser.add_argument("--set", nargs="*", default=[], help="which of GRAPH and REFERENCE are")
    parser.add_argument("--hosts", nargs="*", default=[], help="the prefixes that are in use")
    args = parser.parse()

    refuse_unread(args.targets, args.typed, args.set, args.hosts)
    return 0


if __name__ == "__main__":
    raise SystemExit(main())
