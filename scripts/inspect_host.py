#!/usr/bin/env python3
"""Show what this machine, or --host, has and which targets can run there.

The facts also go to standard output as JSON. Exit 0 means that they could be read.
"""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "lib"))

from edgeproof import flags
from edgeproof.steps.gates import Check
from edgeproof.steps.step import Step
from flows.hosts.inspection import inspect, show
from flows.hosts.mirror import Mirror
from flows.hosts.remote import Job, RemoteStep, run_on
from flows.hosts.ssh import Host


def main() -> int:
    parser = flags.parser(__doc__)
    flags.add_host(parser, required=False)
    parser.add_argument("--ep-dir", help="the folder of the VitisAI plugin on that machine")
    args = parser.parse()

    if args.host:
        argv = ["inspect_host.py", *([f"--ep-dir={args.ep_dir}"] if args.ep_dir else [])]
        with RemoteStep("inspect_host", None, args.root) as remote:
            job = Job(Mirror.of(args.root, args.host), argv)
            run_on(remote, Host.from_flags(args), job, Path(__file__).resolve().parent)
        return remote.exit_code
    with Step("inspect_host", None, args.root) as step:
        step.fields = inspect(args.root, args.ep_dir)
        show(step.fields)
        step.checks.append(Check("disk_free_gib", step.fields["disk_free_gib"], ">", 0))
    step.print_summary(*step.fields)
    return step.exit_code


if __name__ == "__main__":
    raise SystemExit(main())
