"""LiteRT's log, through to the delegation gates: no log passes without XNNPACK in it."""

from edgeproof.backends.litert.delegation import delegation_checks, parse_log
from edgeproof.running.runner import fatal_line

SEEDS = [
    b"INFO: Created TensorFlow Lite XNNPACK delegate for CPU.\nVERBOSE: Replacing 7 out of 7 "
    b"node(s) with delegate (TfLiteXNNPackDelegate) node, yielding 1 partitions for subgraph 0.\n",
    b"Partitioned subgraph<0>, selected 3 ops, from a total of 9 ops. resulted in 2 partitions.\n"
    b"ERROR: Following operations are not supported by GPU delegate:\nGATHER: no\n"
    b"3 operations will run on the GPU, and the remaining 6 operations\nCheck failed: x\n",
]


def one_input(data: bytes) -> None:
    log = data.decode(errors="replace")
    fatal_line(log)
    checks = delegation_checks({**parse_log(log), "is_fully_accelerated": True})
    assert "XNNPACK" in log or not all(check.passed for check in checks)
