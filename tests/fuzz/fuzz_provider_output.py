"""What providers write: their logs, and a profile with unescaped names."""

import tempfile
from pathlib import Path

from edgeproof.backends.litert import delegation
from edgeproof.backends.onnx import provider_log
from edgeproof.backends.onnx.profiles import read_profile, summarize_profile
from edgeproof.storage import strict_json

SEEDS = [
    b'[{"cat" : "Node","dur" :1,"name" :"a "b"_kernel_time","args" : '
    b'{"op_name" : "MatMul","provider" : "vitisai"}}]',
    b"[Vitis AI EP] No. of Operators :   CPU 8 NPU 23 VITIS_EP_CPU 1\nActually running on NPU 2",
    b"Partitioned subgraph<0>, selected 3 ops, from a total of 4 ops. resulted in 1\n"
    b"Replacing 1 out of 1 node(s) with delegate (DispatchDelegate) node, yielding 1 partitions",
]


def one_input(data: bytes) -> None:
    log = data.decode(errors="replace")
    checks = provider_log.log_checks(provider_log.parse_log(log))
    for target in ("litert_gpu", "litert_npu"):
        checks += delegation.accelerator_checks(delegation.parse_log(log), target)
    strict_json.encode([check.describe() for check in checks])
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "profile.json")).write_bytes(data)
        summarize_profile(read_profile(path), path)
