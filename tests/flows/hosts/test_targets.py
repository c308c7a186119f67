"""Whole Make targets with a host set: the export is here, and the check or the probe there."""

from pathlib import Path

import pytest

from support.ssh_host import powershell_lab, ssh_lab
from support.steps import read_report, run_make, verdict
from support.webgpu import WEBGPU, webgpu_env

pytestmark = pytest.mark.slow


@pytest.mark.long
@pytest.mark.usefixtures("default_runs")
def test_the_default_model_is_checked_on_a_host_that_has_no_torch(tmp_path_factory):
    with ssh_lab(tmp_path_factory.mktemp("lab")) as lab:
        host = "MAC_HOST=mac", f"MAC_PYTHON={lab.python}", f"SSH_CONFIG={lab.config}"
        first, second = (run_make("cpu-check", "L=128", *host) for _ in range(2))
    assert (first.returncode, second.returncode) == (0, 0)
    assert "sending 0 of" not in first.stderr and "sending 0 of" in second.stderr
    block = read_report("results/mac/cpu_check_L128.json")["edgeproof"]
    assert (block["verdict"], block["placement"]["node_share"]) == ("pass", 1)
    assert "torch" not in block["env"]["packages"]
    assert (lab.home / "edgeproof-host/work").is_dir()


@pytest.mark.long
def test_a_bundle_probed_through_powershell_names_its_provider_and_no_npu(tmp_path_factory):
    env = webgpu_env()
    with powershell_lab(tmp_path_factory.mktemp("lab"), env) as lab:
        host = "NPU_HOST=mac", f"NPU_PYTHON={lab.python}", f"SSH_CONFIG={lab.config}"
        assert run_make("bundle", *host, "PROVIDER=webgpu").returncode == 0
        (bundle,) = Path("results").glob("*/bundle")
        manifest = (bundle / "manifest.json").read_bytes()
        for_the_npu = run_make("bundle", *host)

    assert read_report(bundle / "manifest.json")["component"].endswith("_webgpu_only")
    report = read_report(bundle / "validation_report.json")
    assert (report["provider"], report["npu_node_events"]) == (WEBGPU, 0)
    assert for_the_npu.returncode and (bundle / "manifest.json").read_bytes() == manifest
    assert verdict(next(Path("results/mac").glob("*/head/validation.json"))) == "error"
    assert run_make("verify").returncode == 0
