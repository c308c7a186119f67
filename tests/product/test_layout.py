"""The rules that let any script run alone, from a bare copy, on any system."""

import ast
import graphlib
import subprocess
import sys

import pytest

from support.ssh_host import bare_python
from support.steps import REPO

SCRIPTS = sorted((REPO / "scripts").glob("*.py"))
LIB = sorted((REPO / "lib").rglob("*.py"))
FLOWS = sorted((REPO / "scripts/flows").rglob("*.py"))


def module_name(path):
    parts = path.relative_to(REPO).with_suffix("").parts[1:]
    return ".".join(parts).removesuffix(".__init__")


MODULES = {module_name(path): path for path in SCRIPTS + FLOWS + LIB}


def imported(path):
    """Also from inside functions. Of `from a import b`, the module `a.b` if there is one."""
    nodes = list(ast.walk(ast.parse(path.read_bytes(), feature_version=(3, 11))))
    names = {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
    for node in (node for node in nodes if isinstance(node, ast.ImportFrom)):
        inner = (f"{node.module}.{alias.name}" for alias in node.names)
        names |= {name if name in MODULES else node.module for name in inner}
    return names


def importers(paths, *modules):
    assert paths
    tops = {path: {name.partition(".")[0] for name in imported(path)} for path in paths}
    return [str(path.relative_to(REPO)) for path in paths if tops[path] & set(modules)]


def test_imports_point_from_scripts_to_flows_to_lib():
    assert importers(SCRIPTS + FLOWS + LIB, *(script.stem for script in SCRIPTS)) == []
    assert importers(LIB, "flows", "transformers") == []
    assert importers(SCRIPTS, "flows")


def test_no_import_leads_back_to_its_module():
    uses = {name: imported(path) & MODULES.keys() for name, path in MODULES.items()}
    assert "edgeproof.errors" in uses["edgeproof.steps.step"]
    graphlib.TopologicalSorter(uses).prepare()


def test_the_top_of_the_library_is_small():
    assert len(list((REPO / "lib/edgeproof").glob("*.py"))) <= 12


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
