"""Fuzz one parser with atheris:  run.py manifest -max_total_time=60

A target is a module `fuzz_<name>.py` with `SEEDS` and `one_input(data)`. It may refuse its input
with one of our errors. Any other exception is a finding, to be kept in `found/<name>/`.
"""

import importlib
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import atheris

HERE = Path(__file__).resolve().parent
sys.path[:0] = [str(HERE.parents[1] / folder) for folder in ("lib", "scripts", "tests")]


def main():
    name, *options = sys.argv[1:]
    with atheris.instrument_imports(include=["edgeproof", "flows"]):
        from edgeproof.errors import GateFailure, StepError

        target = importlib.import_module(f"fuzz.fuzz_{name}")

    def one_input(data):
        with suppress(StepError, GateFailure):
            target.one_input(data)

    with tempfile.TemporaryDirectory() as corpus:
        for number, seed in enumerate(target.SEEDS):
            Path(corpus, str(number)).write_bytes(seed)
        atheris.Setup([sys.argv[0], corpus, "-timeout=10", *options], one_input)
        atheris.Fuzz()


if __name__ == "__main__":
    main()
