import json

import pytest

from support.steps import PUBLIC_DATA, run_script

CASES = sorted(path.name for path in (PUBLIC_DATA / "cases/check").glob("*")) or ["any"]


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_a_known_case_gives_its_exit_code(name, public_data):
    case = public_data(f"cases/check/{name}")
    expect = json.loads((case / "expect.json").read_text())
    result = run_script(
        "check_graph.py",
        *(
            "--graph",
            next(p for p in case.glob("model.*") if p.suffix in (".onnx", ".tflite")),
            "--reference",
            case / "reference.npz",
        ),
        *("--report", "report.json", "--precision", expect["precision"]),
    )
    assert result.returncode == expect["exit"]
