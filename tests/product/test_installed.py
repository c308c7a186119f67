"""The wheel, installed outside the checkout."""

import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import numpy as np
import pytest
from onnx import helper

from edgeproof.backends.options import FOLDER_VARIABLE, emulator_folder
from edgeproof.running import emulator
from support import row_models
from support.graphs import random_values, save_graph, value
from support.steps import REPO, verdict

pytestmark = pytest.mark.slow


@pytest.fixture
def edgeproof(tmp_path):
    subprocess.run([sys.executable, "-m", "build", "--wheel", "-o", "dist", REPO], check=True)
    venv.create("env é", symlinks=True)
    (wheel,) = Path("dist").glob("*.whl")
    pip = [sys.executable, "-m", "pip", "--python", "env é/bin/python"]
    subprocess.run([*pip, "install", "--no-deps", wheel], check=True)
    # The runtimes are lent, after the wheel on the path, to spare gigabytes of downloads.
    (packages,) = Path("env é").glob("lib/*/site-packages")
    (packages / "runtimes.pth").write_text(sysconfig.get_path("purelib"))
    (packages / "numpy").symlink_to(Path(np.__file__).parent.resolve())
    return tmp_path / "env é/bin/edgeproof"


def test_the_emulator_does_not_load_the_packages_beside_the_wheel(edgeproof, monkeypatch):
    monkeypatch.setenv(FOLDER_VARIABLE, str(folder := emulator_folder(REPO)))
    if cause := emulator.obstacle(folder):
        pytest.skip(cause)
    ends = ([value(name, "f4", [3, 8])] for name in "xy")
    save_graph("g.onnx", [helper.make_node("Neg", ["x"], ["y"])], *ends)
    x = random_values(2, 3, 8)
    np.savez("r.npz", a_x=x[0], a_y=-x[0], b_x=x[1], b_y=-x[1])
    flags = "--graph=g.onnx", "--reference=r.npz", "--emulate=cortex-a76"
    assert subprocess.run([edgeproof, "check", *flags]).returncode == 0


def test_the_installed_command_runs_a_target_and_a_script_in_the_users_folder(edgeproof):

    row_models.save_model("my model")
    Path("texts.txt").write_text("The first record.\nAnd the second one.\n")
    variables = "L=32", "MODEL=my model", "RECORDS=texts.txt"
    made = subprocess.run([edgeproof, "cpu-check", *variables], capture_output=True, text=True)
    assert made.returncode == 0, made.stderr
    assert verdict("results/cpu_check_L32.json") == "pass"
    assert subprocess.run([edgeproof, "verify_bundle.py", "absent"]).returncode == 2
