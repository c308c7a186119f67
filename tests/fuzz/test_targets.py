"""Each fuzz target still takes its seeds, and what the fuzzer once found stays fixed."""

import importlib
from contextlib import suppress
from pathlib import Path

import pytest

from edgeproof.errors import GateFailure, StepError

HERE = Path(__file__).parent
NAMES = sorted(path.stem.removeprefix("fuzz_") for path in HERE.glob("fuzz_*.py"))


@pytest.mark.parametrize("name", NAMES)
def test_seeds_are_read_and_findings_are_at_most_refused(name):
    target = importlib.import_module(f"fuzz.fuzz_{name}")
    accepted = 0
    for data in [*target.SEEDS, *map(Path.read_bytes, HERE.glob(f"found/{name}/*"))]:
        with suppress(StepError, GateFailure):
            target.one_input(data)
            accepted += 1
    assert accepted, "a fuzzer that starts from refused seeds reaches nothing"
