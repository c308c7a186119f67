"""A vendor's build of onnxruntime, as old as AMD's and on numpy 1, in an environment of its own."""

import os
import subprocess
from pathlib import Path

import pytest

from support.steps import REPO


def openvino_python():
    python = Path(os.environ.get("EDGEPROOF_TEST_TOOLS", "absent"), "openvino/bin/python")
    return python if python.exists() else pytest.skip("EDGEPROOF_TEST_TOOLS has no openvino/")


def run_there(script, *words):
    command = [openvino_python(), REPO / "scripts" / script, *map(str, words)]
    result = subprocess.run(command, capture_output=True, encoding="utf-8")
    print(result.stderr)
    assert "Traceback" not in result.stderr
    return result
