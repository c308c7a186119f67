#!/usr/bin/env python3
"""Run one step on a lab host over ssh:  run_remote.py --host mac -- check_row.py --tflite F

The files that the step reads are sent unless the host has them. Its reports, logs and rows come
back into results/<host>/, logs/<host>/ and cache/<host>/, and its exit code is this one's.
"""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "lib"))

from edgeproof import flags
from edgeproof.steps import files
from flows.bundle.withdrawing import withdraw_disproved
from flows.hosts.jobs import Command
from flows.hosts.remote import RemoteStep, run_on
from flows.hosts.ssh import Host

SCRIPTS = Path(__file__).resolve().parent


def main() -> int:
    parser = files.Parser(__doc__)
    flags.add_host(parser, required=True)
    parser.add_argument(
        "--send", type=files.read, action="append", default=[], help="one more file or folder"
    )
    parser.add_argument("step", nargs="+", help="after --: a script and its arguments")
    args = parser.parse()
    script = SCRIPTS / f"{Path(args.step[0]).name.removesuffix('.py')}.py"
    if not script.is_file():
        parser.error(f"there is no script {script.name}")
    command = Command(script, args.step[1:], args.host)

    with RemoteStep(script.stem, command.report) as step:
        run_on(step, Host.from_flags(args), command.job(args.send), SCRIPTS)
    withdraw_disproved(command.root, command.report, command.report_on_the_host)
    return step.exit_code


if __name__ == "__main__":
    raise SystemExit(main())
