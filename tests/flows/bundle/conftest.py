import shutil
from pathlib import Path

import pytest

from edgeproof.backends.options import RunOptions
from edgeproof.steps.step import Step
from edgeproof.storage import strict_json
from flows.bundle.bundling import Request, make_bundle
from flows.bundle.verifying import verify
from support.heads import seeded_head, users_report
from support.steps import run_script


@pytest.fixture(scope="session")
def probed_head(tmp_path_factory):
    head = seeded_head(tmp_path_factory.mktemp("probed"))
    assert head.export().exit_code == 0
    files = ["--graph", head.graph, "--activations", head.held_out, "--report", "cpu.json"]
    result = run_script("probe_placement.py", *files, "--provider", "cpu", cwd=head.folder)
    assert result.returncode == 0
    return head


class Lab:
    """A head, its activations and two passing reports in the working folder."""

    graph, activations, folder = Path("head.onnx"), Path("held_out.npz"), Path("bundle")
    users, ours = Path("users.json"), Path("cpu.json")

    def __init__(self, source):
        for path in (self.graph, self.activations, self.ours):
            shutil.copy(source / path, path)
        self.write_users_report()

    def write_users_report(self, **changes):
        strict_json.write(self.users, users_report(self.graph, self.activations, **changes))

    def flags(self, report=None):
        files = ["--graph", self.graph, "--activations", self.activations]
        return [*files, "--validation-report", report or self.users, "--output-dir", self.folder]

    def bundle(self, report=None, target="vitisai", revision="abc", component=None):
        files = self.graph, report or self.users, self.activations, self.folder
        with Step("bundle_head", Path("bundling.json")) as step:
            make_bundle(step, Request(*files, [target], revision, component))
        return step

    def verify(self, run=False):
        with Step("verify_bundle", None) as step:
            verify(step, self.folder, RunOptions() if run else None, None)
        return step

    def contents(self):
        return {path.name: path.read_bytes() for path in self.folder.rglob("*.*")}


@pytest.fixture
def lab(probed_head):
    return Lab(probed_head.folder)
