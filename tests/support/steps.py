"""Run the real scripts and targets, and read what they leave."""

import json
import os
import subprocess
import sys
from pathlib import Path

REPO = Path(__file__).resolve().parents[2]
PUBLIC_DATA = Path(os.environ.get("EDGEPROOF_TEST_DATA", REPO.parent / "shared"))


def command(script, *arguments):
    return [sys.executable, str(REPO / "scripts" / script), *map(str, arguments)]


def _run(words, env=None, timeout=900, **options):
    env = {**os.environ, **(env or {})}
    result = subprocess.run(
        words, capture_output=True, encoding="utf-8", env=env, timeout=timeout, **options
    )
    print(result.stderr)  # pytest shows it when the test fails
    assert "Traceback" not in result.stderr
    return result


def run_script(script, *arguments, **options):
    return _run(command(script, *arguments), **options)


def make_command(*arguments):
    make = ["make", "--no-print-directory", "-f", str(REPO / "Makefile")]
    return [*make, f"PYTHON={sys.executable}", *map(str, arguments)]


def run_make(*arguments, **options):
    return _run(make_command(*arguments), **options)


def read_report(path):
    def refuse(constant):
        raise AssertionError(f"{path} holds {constant}")

    return json.loads(Path(path).read_bytes(), parse_constant=refuse)


def verdict(path):
    return read_report(path)["edgeproof"]["verdict"]


def failed_checks(path):
    checks = read_report(path)["edgeproof"]["checks"]
    return [check["name"] for check in checks if not check["passed"]]


def last_line(result):
    return result.stderr.strip().splitlines()[-1]
