"""The wheel, installed outside the checkout."""

import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from support import row_models
from support.steps import REPO, verdict

pytestmark = pytest.mark.slow


def test_the_installed_command_runs_a_target_and_a_script_in_the_users_folder(tmp_path):
    subprocess.run([sys.executable, "-m", "build", "--wheel", "-o", "dist", REPO], check=True)
    venv.create("env é", symlinks=True)
    (wheel,) = Path("dist").glob("*.whl")
    pip = [sys.executable, "-m", "pip", "--python", "env é/bin/python"]
    subprocess.run([*pip, "install", "--no-deps", wheel], check=True)
    # The runtimes are lent, after the wheel on the path, to spare gigabytes of downloads.
    (packages,) = Path("env é").glob("lib/*/site-packages")
    (packages / "runtimes.pth").write_text(sysconfig.get_path("purelib"))
    edgeproof = tmp_path / "env é/bin/edgeproof"

    row_models.save_model("my model")
    Path("texts.txt").write_text("The first record.\nAnd the second one.\n")
    variables = "L=32", "MODEL=my model", "RECORDS=texts.txt"
    made = subprocess.run([edgeproof, "cpu-check", *variables], capture_output=True, text=True)
    assert made.returncode == 0, made.stderr
    assert verdict("results/cpu_check_L32.json") == "pass"
    assert subprocess.run([edgeproof, "verify_bundle.py", "absent"]).returncode == 2
