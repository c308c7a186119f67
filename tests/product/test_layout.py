"""The rules that let any script run alone, from a bare copy, on any system."""

import ast
import subprocess
import sys

import pytest

from support.ssh_host import bare_python
from support.steps import REPO

SCRIPTS = sorted((REPO / "scripts").glob("*.py"))
LIB = sorted((REPO / "lib").rglob("*.py"))
FLOWS = sorted((REPO / "scripts/flows").rglob("*.py"))


def imported(path):
    nodes = list(ast.walk(ast.parse(path.read_bytes(), feature_version=(3, 10))))
    names = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    names += [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
    return {name.partition(".")[0] for name in names}


def importers(paths, *modules):
    assert paths
    return [str(path.relative_to(REPO)) for path in paths if imported(path) & set(modules)]


def test_imports_point_from_scripts_to_flows_to_lib():
    assert importers(SCRIPTS + FLOWS + LIB, *(script.stem for script in SCRIPTS)) == []
    assert importers(LIB, "flows", "transformers") == []
    assert importers(SCRIPTS, "flows")


def test_nothing_needs_a_module_that_windows_lacks():
    assert importers(SCRIPTS + FLOWS + LIB, "resource", "pwd", "termios") == []


@pytest.fixture(scope="module")
def only_numpy(tmp_path_factory):
    return bare_python(tmp_path_factory.mktemp("bare"), ["numpy"])


@pytest.mark.parametrize("script", SCRIPTS, ids=lambda script: script.stem)
def test_help_needs_only_numpy(only_numpy, script):
    result = subprocess.run([only_numpy, script, "--help"], capture_output=True, text=True)
    assert result.returncode == 0 and result.stdout.startswith("usage:"), result.stderr


def test_the_runtimes_are_told_to_send_no_telemetry():
    code = "import edgeproof, os; print(*(v for k, v in os.environ.items() if 'TELEMETRY' in k))"
    env = {"PYTHONPATH": str(REPO / "lib")}
    assert subprocess.check_output([sys.executable, "-c", code], env=env).split() == [b"1", b"1"]
