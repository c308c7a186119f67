import pytest

from edgeproof.backends.onnx.profiles import measure_placement, placement_checks, summarize_profile
from edgeproof.errors import StepError
from edgeproof.running.runner import fatal_line
from edgeproof.storage import strict_json
from flows.head.gates import shards_check
from support.heads import CPU, node_event, profile_events

PARTITION = node_event("vitisai", "vitisai_135_0", 9000)


def matmul(provider, microseconds, columns, name="node"):
    return node_event(provider, "MatMul", microseconds, [(1, 64)], (1, columns), name)


def failing(target, *runs, weights=0):
    profile = summarize_profile(profile_events(*runs), "profile", weights)
    return [check.name for check in placement_checks(profile, target) if not check.passed]


def test_the_recorded_npu_profile_passes_with_one_node_of_eight(public_data):
    path = public_data("data/npu/ort_profile_npu.json")
    events = strict_json.read(path)
    profile = summarize_profile(events, path, 2048 * 131072)
    found = measure_placement(profile, "VitisAIExecutionProvider")

    assert (len(events), profile["runs"]) == (12, 1)
    counts = {name: (p["events"], p["microseconds"]) for name, p in profile["providers"].items()}
    assert counts == {"vitisai": (1, 9064), CPU: (7, 9655 - 9064)}
    assert (found["node_share"], round(found["time_share"], 3)) == (0.125, 0.939)
    assert "MatMul" not in found["left_to_cpu"]
    assert all(check.passed for check in placement_checks(profile, "vitisai"))


@pytest.mark.parametrize(
    ("log", "said"),
    [
        ("vitisai_llvm_assert.log", "Assertion failed: idx < size()"),
        ("vitisai_fatal_hang.log", "Attrs doesn't contain attribute scale"),
    ],
)
def test_the_recorded_compiler_logs_give_their_fatal_line(public_data, log, said):
    lines = public_data(f"data/npu/{log}").read_text().splitlines()
    assert said in fatal_line("\n".join(lines))
    assert fatal_line("\n".join(lines[:3])) is None


def test_a_warm_up_that_holds_the_time_does_not_hide_matmuls_on_the_cpu():
    run = [node_event("gpu", "Relu", 2_000_000), matmul(CPU, 100, 4096)]
    assert failing("gpu", run) == ["work_share_on_target"]


def test_a_warm_up_does_not_hide_other_slow_operators_on_the_cpu():
    runs = [[matmul("gpu", time, 8), node_event(CPU, "Det", 900)] for time in (10**6, 20, 30, 20)]
    assert failing("gpu", *runs) == ["time_share_on_target"]


def test_a_slow_partition_with_few_of_the_weights_fails():
    run = [PARTITION, matmul(CPU, 10, 3000)]
    assert failing("vitisai", run, run, weights=64 * 4000) == ["work_share_on_target"]


def test_an_embedding_table_does_not_count_as_the_partitions_work():
    lookup = node_event(CPU, "Gather", 1, [(10**5, 64), (1,)])
    run = [lookup, PARTITION, matmul(CPU, 10, 3000)]
    assert failing("vitisai", run, weights=64 * (10**5 + 3000)) == ["work_share_on_target"]


def test_a_convolution_counts_once_for_each_place():
    convolution = node_event(CPU, "Conv", 1, [(1, 3, 64, 64), (8, 3, 3, 3)], (1, 8, 64, 64))
    assert failing("gpu", [convolution, matmul("gpu", 50, 1000)]) == ["work_share_on_target"]


@pytest.mark.parametrize(("name", "placed"), [("whitening_mix", True), ("logits_offset_0", False)])
def test_only_the_whitening_may_stay_on_the_cpu_however_small_a_shard_is(name, placed):
    run = [matmul(CPU, 50, 64, name), PARTITION]
    assert failing("vitisai", run, weights=64 * 4000) == []
    found = measure_placement(summarize_profile(profile_events(run), "", 64 * 4000), "vitisai")
    assert shards_check(found["heavy_nodes_on_cpu"]).passed is placed


def test_copies_are_no_placement():
    run = [node_event("gpu", "MemcpyToHost", 9000), node_event(CPU, "Det", 10)]
    assert len(failing("gpu", run)) == 3
    assert failing("gpu", [node_event("gpu", "Relu", 1), *run]) == ["time_share_on_target"]


def test_the_wait_for_queued_matmuls_is_the_devices_time():
    run = [matmul("gpu", 5, 4096), node_event("gpu", "MemcpyToHost", 900)]
    assert failing("gpu", [*run, node_event(CPU, "QuantizeLinear", 60)]) == []


def test_one_stalled_run_does_not_decide():
    runs = [[PARTITION, node_event(CPU, "Concat", time)] for time in (5, 5, 10**7, 5)]
    assert failing("vitisai", *runs) == []


def test_an_empty_profile_proves_nothing():
    assert len(failing("vitisai")) == 3


@pytest.mark.parametrize("events", [{}, [1], [node_event(CPU, "Add", "slow")]])
def test_a_damaged_profile_is_refused(events):
    with pytest.raises(StepError, match="profile.json"):
        summarize_profile(events, "profile.json")
