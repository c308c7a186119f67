import struct

import pytest

from edgeproof.backends.litert.delegation import (
    XNNPACK,
    delegated_share,
    delegation_checks,
    parse_log,
)
from edgeproof.backends.litert.placement import judge_xnnpack
from edgeproof.backends.litert.verbose_log import SEVERITY, find_switch, macho_symbols
from edgeproof.steps.step import Step

SECOND = XNNPACK, 4, 4, 1, 0, "main"
RECORDED = {
    "linux_cpu_full": ([(XNNPACK, 250, 250, 1, 0, "main")], 1.0),
    "linux_cpu_full_smollm2": ([(XNNPACK, 1810, 1810, 1, 0, "main")], 1.0),
    "linux_cpu_two_signatures": (
        [(XNNPACK, 1810, 1810, 1, 0, "layers"), (XNNPACK, 1810, 1810, 1, 1, "serving_default")],
        1.0,
    ),
    "linux_cpu_partial": ([(XNNPACK, 258, 266, 9, 0, "main")], 258 / 266),
    "linux_cpu_none_builtin": ([], 0.0),
    "linux_cpu_verbose_off": ([], None),
    "linux_npu_falls_back_to_cpu": ([(XNNPACK, 250, 250, 1, 0, "main")], 1.0),
    "linux_gpu_no_adapter": ([], 0.0),
    "android_npu_full": ([("DispatchDelegate", 1, 1, 1, 0, "main"), SECOND], 4 / 5),
    "android_gpu_full": ([("LITERT_CL", 1713, 1713, 1, 0, "main"), SECOND], 4 / 1717),
    "android_gpu_partial": ([("LITERT_CL", 109, 3673, 3, 0, "prefill_1024")], 0.0),
    "macos_gpu_refused": ([], 0.0),
}
KEYS = "delegate", "delegated", "total", "partitions", "subgraph", "subgraph_name"
CREATED = "INFO: Created TensorFlow Lite XNNPACK delegate for CPU.\n"


@pytest.fixture
def recorded(public_data):
    return lambda name: parse_log(public_data(f"data/litert/logs/{name}.log").read_text("utf-8"))


@pytest.mark.parametrize("name", RECORDED)
def test_a_recorded_log_parses_to_what_ran(recorded, name):
    parsed = recorded(name)
    entries = [tuple(entry[key] for key in KEYS) for entry in parsed["replacing"]]
    assert (entries, delegated_share(parsed)) == RECORDED[name]


def test_recorded_npu_partitions_and_refused_operators(recorded):
    partitioned = {"subgraph": 0, "selected": 1813, "total": 1813, "partitions": 1}
    assert recorded("android_npu_full")["partitioned"] == [partitioned]
    unsupported = recorded("android_gpu_partial")["unsupported_operators"]
    assert unsupported == ["BROADCAST_TO", "SLICE", "TRANSPOSE"]
    refused = recorded("macos_gpu_refused")
    assert refused["unsupported_operators"] == ["GATHER_ND", "GREATER_EQUAL", "LESS_EQUAL"]
    assert refused["gpu_split"] == {"gpu": 536, "cpu": 43}


def evidence(log, flag=True):
    return {**parse_log(log), "is_fully_accelerated": flag}


def test_the_runtimes_flag_alone_names_no_processor():
    other = (
        "x: Replacing 9 out of 9 node(s) with delegate (LITERT_METAL) node, yielding 1 partitions"
    )
    for log in ("", CREATED + other):
        assert not all(check.passed for check in delegation_checks(evidence(log)))


@pytest.mark.parametrize("control_flag, code", [(False, 0), (True, 1)])
def test_counts_that_were_not_logged_are_unknown_and_the_control_still_counts(control_flag, code):
    session = {"placement": evidence(CREATED), "placement_control": evidence(CREATED, control_flag)}
    with Step("s", None) as step:
        judge_xnnpack(step, [session])
    assert (step.exit_code, step.placement["delegation"]) == (code, "unknown")


def test_the_switch_is_found_in_a_mach_o_symbol_table():
    names = b"\0_" + SEVERITY + b"\0_Exported\0"
    entries = [(1, 0x26, 0x999), (1, 0x0E, 0x5000), (len(SEVERITY) + 3, 0x0F, 0x1000)]
    table = b"".join(struct.pack("<IBBHQ", name, kind, 1, 0, at) for name, kind, at in entries)
    header = struct.pack("<16xI12x6I", 1, 2, 24, 56, 3, 56 + len(table), len(names))
    assert find_switch(macho_symbols(memoryview(header + table + names))) == ("Exported", 0x4000)
