import numpy as np
import pytest
from onnx import helper

from edgeproof.backends.onnx.profiles import summarize_profile
from edgeproof.backends.options import RunOptions
from edgeproof.running import workers
from edgeproof.running.loop import open_graph
from edgeproof.running.runner import Runner
from edgeproof.steps.step import Step
from flows.probe import run
from flows.probe.workloads import HeadRows
from support.graphs import random_values, save_graph, value
from support.heads import CPU, node_event, profile_events, seeded_head
from support.reports import rewrite
from support.steps import failed_checks, last_line, read_report, run_script, verdict
from support.webgpu import WEBGPU, webgpu_env


@pytest.fixture(scope="module")
def head(tmp_path_factory):
    made = seeded_head(tmp_path_factory.mktemp("head"))
    assert made.export().fields["recipe"] == "plain"
    return made


def probe(*flags, **options):
    return run_script("probe_placement.py", "--report", "probe.json", *flags, **options)


def probe_head(head, *flags, activations=None, **options):
    files = ["--graph", head.graph, "--activations", activations or head.held_out]
    return probe(*files, *flags, **options)


def bundle(head, *flags):
    files = ["--graph", head.graph, "--activations", head.held_out]
    report = ["--validation-report", "probe.json", "--output-dir", "bundle"]
    return run_script("bundle_head.py", *files, *report, *flags)


def matmul_graph(names=("x", "y"), stored=None, error=0.0):
    x, weights = random_values(8, 64), random_values(64, 64, seed=1)
    ends = [value(names[0], "f4", [8, 64])], [value(names[1], "f4", [8, 64])]
    node = helper.make_node("MatMul", [names[0], "w"], [names[1]])
    save_graph("graph.onnx", [node], *ends, {"w": weights * np.float32(1 + error)})
    np.savez("reference.npz", **dict(zip(stored or names, (x, x @ weights), strict=True)))
    return ["--graph", "graph.onnx", "--reference", "reference.npz"]


def test_with_no_npu_the_report_says_cpu_only_and_counts_no_npu_event(head):
    result = probe_head(head, "--cpu-if-no-npu")

    assert result.returncode == 0 and "CPU only; no NPU placement" in result.stderr
    report = read_report("probe.json")
    assert (report["npu_node_events"], report["npu_devices"], report["provider"]) == (0, 0, CPU)
    assert report["hardware"].startswith("CPU only") and report["held_out"] is True
    assert len(report["npu_rows"]) == len(report["source_cpu_reference"]) == 8
    assert 0 < report["latency_ms"]["cpu"]["p50"] <= report["latency_ms"]["cpu"]["p95"]


@pytest.mark.parametrize(
    "flags",
    [[], ["--cpu-if-no-npu", "--provider", "vitisai"], ["--cpu-if-no-npu", "--ep-dir", "."]],
)
def test_a_missing_provider_is_refused_with_what_to_try(head, flags):
    result = probe_head(head, *flags)
    assert result.returncode == 2 and "NPU_EP_DIR" in last_line(result)
    assert verdict("probe.json") == "error"


def test_a_library_that_does_not_load_is_refused(tmp_path):
    (tmp_path / "onnxruntime_vitisai_ep.dll").write_bytes(b"not a library")
    result = probe(*matmul_graph(), "--ep-dir", tmp_path, "--cpu-if-no-npu")
    assert result.returncode == 2 and "cannot load the provider" in last_line(result)


def test_a_provider_that_takes_no_node_fails_though_the_numbers_pass(head):
    result = probe_head(head, "--provider", "azure", "--cpu-if-no-npu")

    assert result.returncode == 1 and "MatMul" in last_line(result)
    failed = failed_checks("probe.json")
    assert "shard_matmuls_on_cpu" in failed and "worst_row_snr_db" not in failed
    assert bundle(head, "--provider", "azure").returncode == 1


def test_the_probe_needs_only_numpy_and_onnxruntime(head, tmp_path):
    absent = ["onnx", "torch", "transformers", "safetensors", "psutil", "tqdm", "huggingface_hub"]
    hide = f"import sys; sys.modules.update(dict.fromkeys({absent}))"
    (tmp_path / "sitecustomize.py").write_text(hide)
    assert probe_head(head, "--cpu-if-no-npu", env={"PYTHONPATH": str(tmp_path)}).returncode == 0


def test_calibration_rows_in_another_file_are_not_held_out(head):
    rows = head.save_activations("seen.npz", np.load(head.calibration)["x"][:4, 0, 0])
    assert probe_head(head, "--provider", "cpu", activations=rows).returncode == 1
    assert failed_checks("probe.json") == ["rows_seen_in_calibration"]


def test_one_row_four_times_is_one_row(head):
    rows = head.save_activations("same.npz", np.load(head.held_out)["x"][[0] * 4, 0, 0])
    assert probe_head(head, "--provider", "cpu", activations=rows).returncode == 1
    assert failed_checks("probe.json") == ["distinct_rows"]


def test_a_load_past_the_time_limit_replaces_an_earlier_pass():
    flags = [*matmul_graph(), "--provider", "cpu"]
    assert probe(*flags).returncode == 0

    result = probe(*flags, "--time-limit-s", 0)

    assert result.returncode == 2 and "--time-limit-s" in last_line(result)
    assert verdict("probe.json") == "error"


def test_a_graph_that_is_wrong_on_the_cpu_never_reaches_the_provider():
    result = probe(*matmul_graph(error=0.1), "--provider", "azure")
    assert result.returncode == 1 and "was not tried" in result.stderr
    assert read_report("probe.json")["session_providers"] == [CPU]


@pytest.mark.parametrize(("error", "failed"), [(5e-4, []), (2e-3, ["relative_l2"])])
def test_encoder_fixtures_are_held_to_their_relative_l2(error, failed):
    files = matmul_graph(("pixels", "latent"), ("ramp_pixels", "ramp_reference"), error)
    assert probe(*files, "--provider", "cpu").returncode == len(failed)
    assert failed_checks("probe.json") == failed


@pytest.mark.parametrize(("gain", "code"), [(1.0, 0), (1.1, 1)])
def test_an_npu_session_is_judged_on_its_own_numbers_and_bundles_as_one(
    head, tmp_path, monkeypatch, gain, code
):
    class AsIfOnTheNpu(Runner):
        """Runs on the CPU, and answers with a profile shaped like the recorded one."""

        def __init__(self, graph, options, *rest, **named):
            super().__init__(graph, RunOptions(profile=True), *rest, **named)
            self.placed = options.provider == "vitisai"

        def run(self, feed):
            result = super().run(feed)
            result.outputs["logits_concatenated"] *= gain if self.placed else 1
            if self.placed:
                nodes = [node_event("vitisai", "vitisai_1_0", 9000), node_event(CPU, "Concat", 9)]
                profile = summarize_profile(profile_events(*[nodes] * 8), "profile")
                self.facts.update(provider="vitisai", profile=profile, devices=[{"type": "NPU"}])
            return result

        def finish(self):
            return self.facts

    monkeypatch.setattr(workers, "Runner", AsIfOnTheNpu)
    with Step("probe_placement", tmp_path / "probe.json") as step:
        graph = open_graph(step, head.graph)
        run.probe(
            step,
            graph,
            HeadRows(step, graph, head.held_out),
            RunOptions(1, "vitisai"),
            workers.Schedule(),
        )

    assert (step.exit_code, step.fields["npu_node_events"]) == (code, 8)
    assert bundle(head).returncode == code
    if not code:
        assert read_report("bundle/manifest.json")["component"] == "model_output_head_amd_npu"
        assert "qualified for the AMD NPU" in run_script("verify_bundle.py", "bundle").stderr
        rewrite("probe.json", top={"npu_node_events": 3})
        assert "npu_node_events 3" in last_line(bundle(head))


def test_a_real_plugin_proves_a_matmul_placed():
    env = webgpu_env()
    import onnxruntime_ep_webgpu as plugin

    folder = plugin.get_library_path().rpartition("/")[0]
    result = probe(*matmul_graph(), "--provider", "webgpu", "--ep-dir", folder, env=env)

    assert result.returncode == 0
    report = read_report("probe.json")
    placement = report["edgeproof"]["placement"]
    assert (placement["target"], placement["node_share"]) == (WEBGPU, 1.0)
    assert report["npu_node_events"] == 0 and report["hardware"].startswith(WEBGPU)
    assert report["provider_version"] and set(report["latency_ms"]) == {"cpu", "target"}


@pytest.mark.parametrize("script", ["probe_placement.py", "check_graph.py"])
def test_a_real_plugins_silent_fallback_is_caught(script):
    x = np.eye(4, dtype="f4") + random_values(4, 4) / 8
    ends = [value("x", "f4", [4, 4])], [value("y", "f4", [])]
    save_graph("det.onnx", [helper.make_node("Det", ["x"], ["y"])], *ends)
    np.savez("det.npz", x=x, y=np.linalg.det(x))
    flags = ["--graph", "det.onnx", "--reference", "det.npz", "--report", "probe.json"]

    result = run_script(script, *flags, "--provider", "webgpu", env=webgpu_env())

    assert result.returncode == 1 and "left to the CPU: Det" in last_line(result)


@pytest.mark.parametrize("script", ["probe_placement.py", "check_graph.py"])
def test_the_probe_and_the_check_have_the_same_control_and_warning(script):
    ends = [value("x", "f4", [4, 64])], [value("y", "f4"), value("zeros", "f4")]
    nodes = [helper.make_node("MatMul", ["x", w], [y]) for w, y in (("w", "y"), ("nil", "zeros"))]
    x, weights = random_values(4, 64), {"w": random_values(64, 8), "nil": np.zeros((64, 8), "f4")}
    save_graph("g.onnx", nodes, *ends, weights)
    np.savez("g.npz", x=x, y=x @ weights["w"], zeros=x @ weights["nil"])
    flags = ["--graph", "g.onnx", "--reference", "g.npz", "--report", "r.json"]

    result = run_script(script, *flags, "--provider", "webgpu", env=webgpu_env())

    controls = {c["name"]: c["rejected"] for c in read_report("r.json")["edgeproof"]["controls"]}
    assert controls["provider switched off"] and "weak evidence" in result.stderr


def test_one_light_node_on_a_real_plugin_does_not_pass_for_its_warm_up():
    x, weights = random_values(8, 64), random_values(64, 64, seed=1).astype("f8")
    nodes = [
        helper.make_node("Relu", ["x"], ["a"]),
        helper.make_node("Cast", ["a"], ["b"], to=11),  # WebGPU has no float64
        helper.make_node("MatMul", ["b", "w"], ["y"]),
    ]
    ends = [value("x", "f4", [8, 64])], [value("y", "f8", [8, 64])]
    save_graph("graph.onnx", nodes, *ends, {"w": weights})
    np.savez("reference.npz", x=x, y=np.maximum(x, 0) @ weights)
    flags = ["--graph", "graph.onnx", "--reference", "reference.npz", "--report", "check.json"]

    run_script("check_graph.py", *flags, "--provider", "webgpu", env=webgpu_env())

    failed = failed_checks("check.json")
    assert "work_share_on_target" in failed and "node_events_on_target" not in failed
    assert read_report("check.json")["edgeproof"]["placement"]["runs"] > 1


@pytest.mark.slow
def test_the_whitened_head_is_placed_on_webgpu_and_never_reads_as_an_npu_run(tmp_path):
    head = seeded_head(tmp_path, 128, 4096, outlier=True)
    assert head.export(shard_columns=2048).fields["recipe"] == "whitened"

    assert probe_head(head, "--provider", "webgpu", env=webgpu_env()).returncode == 0

    assert bundle(head).returncode == bundle(head, "--cpu-if-no-npu").returncode == 1
    assert bundle(head, "--provider", "webgpu").returncode == 0
    assert read_report("bundle/manifest.json")["component"] == "model_output_head_webgpu_only"
    assert run_script("verify_bundle.py", "bundle", "--run").returncode == 0
