"""What Windows, a vendor's environment, the hub and other exporters do otherwise."""

import http.server
import subprocess
import sys
import threading
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import helper
from packaging.requirements import Requirement

import setup_venv
from edgeproof.backends.registry import read_graph
from flows.hosts.ssh import after_setup
from support.graphs import random_values, save_graph, value
from support.networks import network, network_reference
from support.ssh_host import bare_python
from support.steps import REPO, last_line, make_command, read_report, run_script

FILES = "--reference=reference.npz", "--report=r.json"
CONSOLE = """
import io, os, sys
from pathlib import Path
from edgeproof.console import chatter_to, say

class Console(io.TextIOWrapper):
    def write(self, text):
        if os.fstat(self.fileno()).st_ino != first[self.fileno()]:
            raise OSError("the handle is no console")
        return super().write(text)

first = {n: os.fstat(n).st_ino for n in (1, 2)}
sys.stdout, sys.stderr = (Console(io.FileIO(n, "w", closefd=False), "cp1252") for n in (1, 2))
with chatter_to(Path("log")):
    print("\\u2705"), print("\\u2713", file=sys.stderr)
say("back")
"""


def test_libraries_print_into_the_log_under_a_console_and_a_code_page():
    done = subprocess.run(
        [sys.executable, "-c", CONSOLE], capture_output=True, env={"PYTHONPATH": REPO / "lib"}
    )
    assert (done.returncode, done.stderr) == (0, b"back\n")
    assert Path("log").read_text("utf-8").split() == ["\u2705", "\u2713"]


def test_a_vendors_build_is_named_from_its_files_and_never_installed_over():
    python = bare_python(Path("venv"), ["numpy"])
    (packages,) = Path("venv").glob("lib/*/site-packages")
    files = {
        "onnxruntime/__init__.py": '__version__ = "1.24.1"',
        "onnxruntime/capi/build_and_package_info.py": "package_name = 'onnxruntime-windowsml'",
        "onnxruntime-1.23.2.dist-info/METADATA": "Name: onnxruntime\nVersion: 1.23.2",
    }
    for name, text in files.items():
        (packages / name).parent.mkdir(parents=True, exist_ok=True)
        (packages / name).write_text(text)
    code = (
        "from edgeproof import errors; from edgeproof.running.identity import *\n"
        "from edgeproof.backends.registry import BACKENDS\n"
        "print(runtime_identity(BACKENDS['onnx']), errors.missing_extra('onnx', 'onnx-tools'))"
    )
    said = subprocess.check_output(
        [python, "-c", code], env={"PYTHONPATH": REPO / "lib"}, text=True
    )
    assert "'onnxruntime-windowsml', 'version': '1.24.1'" in said
    assert f"pip install onnx numpy=={np.__version__}" in said


def test_the_npu_extra_leaves_amds_onnxruntime_and_numpy():
    project = pytest.importorskip("tomllib").loads((REPO / "pyproject.toml").read_text())["project"]
    needs = map(Requirement, project["dependencies"] + project["optional-dependencies"]["npu"])
    versions = {need.name: need.specifier for need in needs}
    assert versions.keys() == {"numpy", "psutil", "tqdm"} and "1.26.4" in versions["numpy"]


@pytest.mark.parametrize(
    "shell, line",
    [
        ("Windows_NT $ShellId", "up && go"),
        ("Microsoft.PowerShell", "up; if ($?) { go } else { exit 1 }"),
    ],
)
def test_a_hosts_set_up_comes_first_in_windows_shells(shell, line):
    assert after_setup("up", "go", shell) == line


def test_an_unfit_python_hands_over_to_one_beside_it_or_names_the_way_out(monkeypatch, capfd):
    Path("bin").mkdir()
    Path("setup.py").write_text("print('handed over')")
    monkeypatch.setenv("PATH", str(Path("bin").resolve()))
    monkeypatch.setattr(setup_venv, "PYTHON", Path("absent"))
    monkeypatch.setattr(sys, "argv", ["setup.py"])
    assert setup_venv.run_with_another_python() == 2 and "SETUP_PYTHON=" in capfd.readouterr().err
    Path("bin/python3.12").symlink_to(sys.executable)
    assert setup_venv.run_with_another_python() == 0 and "handed over" in capfd.readouterr().out


@pytest.mark.parametrize(
    "extra, system, refused",
    [
        ("dev", ("Linux", "x86_64", ""), False),
        ("dev", ("Darwin", "arm64", "14.5"), False),
        ("onnx", ("Darwin", "x86_64", "14.5"), True),
        ("litert-export", ("Windows", "AMD64", ""), True),
        ("litert-export", ("Linux", "aarch64", ""), True),
        ("litert", ("Linux", "aarch64", ""), False),
    ],
)
def test_a_system_with_no_wheels_is_told_before_pip_runs(extra, system, refused):
    assert bool(setup_venv.lacks_wheels([extra], *system)) == refused


def test_make_finds_the_interpreter_of_a_windows_environment():
    planned = subprocess.check_output(
        make_command("-n", "trim", "PYTHON=", "OS=Windows_NT"), text=True
    )
    assert ".venv/Scripts/python.exe" in planned and planned.startswith("'py' ")


def test_a_gated_model_asks_for_its_licence_and_a_login():
    class Gated(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(401)
            self.send_header("X-Error-Code", "GatedRepo")
            self.end_headers()

        do_HEAD = do_GET

    with http.server.HTTPServer(("127.0.0.1", 0), Gated) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        env = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HUB_CACHE": "hub"}
        result = run_script("export_row.py", "--model=some/model", "--preflight", env=env)
        server.shutdown()
    assert result.returncode == 2 and "Accept its licence" in last_line(result)


def test_weights_behind_the_links_of_the_hubs_cache_are_read():
    network_reference("reference.npz"), Path("blobs").mkdir(), Path("snapshot").mkdir()
    for number, file in enumerate(read_graph(network("net.onnx", external=True)).files):
        Path("snapshot", file.name).symlink_to(Path("..", file.rename(f"blobs/{number}")))
    assert run_script("check_graph.py", "--graph=snapshot/net.onnx", *FILES).returncode == 0


def test_an_optional_input_is_fed_as_a_tensor():
    given = helper.make_value_info(
        "x", helper.make_optional_type_proto(value("x", "f", [4, 8]).type)
    )
    nodes = [
        helper.make_node("OptionalGetElement", ["x"], ["t"]),
        helper.make_node("Neg", ["t"], ["y"]),
    ]
    save_graph("net.onnx", nodes, [given], [value("y", "f", [4, 8])])
    np.savez("reference.npz", x=random_values(4, 8), y=-random_values(4, 8))
    assert run_script("check_graph.py", "--graph=net.onnx", *FILES).returncode == 0


def test_float8_weights_are_of_eight_bits():
    weight, x = random_values(64, 64), random_values(8, 64, seed=1)
    nodes = [
        helper.make_node("Cast", ["w"], ["wide"], to=onnx.TensorProto.FLOAT),
        helper.make_node("MatMul", ["x", "wide"], ["y"]),
    ]
    ends = ([value(name, "f", [8, 64])] for name in "xy")
    save_graph("net.onnx", nodes, *ends, {"w": weight.astype(ml_dtypes.float8_e4m3fn)})
    np.savez("reference.npz", x=x, y=x @ weight)
    flags = "--graph=net.onnx", *FILES, "--meaning=y=values"
    assert run_script("check_graph.py", *flags).returncode == 1
    assert read_report("r.json")["edgeproof"]["finding"] == "other_precision"
    assert run_script("check_graph.py", *flags, "--precision=int8").returncode == 0
