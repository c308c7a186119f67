import signal
import subprocess
from pathlib import Path

import psutil
import pytest

from support.dask_lab import dask_lab
from support.graphs import random_values, table_graph, table_reference
from support.row_rig import LENGTHS, Rig
from support.ssh_host import free_port, wait_until
from support.steps import command, last_line, read_report, run_script

MANY = {**LENGTHS, **{f"r{n}": 12 for n in range(150)}}


@pytest.fixture
def lab(tmp_path):
    with dask_lab(tmp_path) as running:
        yield running


def stored_rows(rig):
    folder = rig.root / read_report(rig.merged)["hidden_dir"]
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.slow
@pytest.mark.parametrize(
    "how",
    [signal.SIGKILL, pytest.param(signal.SIGSTOP, marks=pytest.mark.slow)],
    ids=["dead", "frozen"],
)
def test_losing_a_worker_midway_gives_the_rows_of_one_machine(lab, tmp_path, how):
    lab.add_workers(tmp_path / "one", tmp_path / "two")
    alone, spread = Rig(tmp_path / "alone", MANY), Rig(tmp_path / "spread", MANY)
    assert alone.check().returncode == 0
    words = command("check_row.py", *spread.arguments, "--threads=1", "--cluster", lab.address)
    with subprocess.Popen(words) as client:
        wait_until(lambda: list(spread.root.glob("cache/rows/*/sessions/2.json")))
        lab.workers[0].send_signal(how)
        assert not spread.merged.exists()
        assert client.wait(120) == 0
    assert stored_rows(spread) == stored_rows(alone)
    assert read_report(spread.merged)["parts"] == 2
    for folder in ("one", "two"):
        assert len(list((tmp_path / folder).rglob("row.tflite"))) == 1
        assert not list((tmp_path / folder).rglob("*.npy"))


@pytest.mark.slow
def test_unlike_workers_are_refused_and_none_at_all_is_an_error(lab, tmp_path):
    rig = Rig(tmp_path / "rig")
    result = rig.check("--cluster", lab.address, "--stall-s=1")
    assert result.returncode == 2 and "no progress for 1 s, with 0 workers" in last_line(result)

    (info := tmp_path / "newer/ai_edge_litert-99.dist-info").mkdir(parents=True)
    (info / "METADATA").write_text("Name: ai-edge-litert\nVersion: 99\n")
    lab.add_workers(tmp_path / "one")
    lab.add_workers(tmp_path / "two", env={"PYTHONPATH": str(info.parent)})
    result = rig.check("--cluster", lab.address)
    assert result.returncode == 2 and "are unlike" in last_line(result)


@pytest.mark.slow
def test_an_unlike_worker_that_joins_later_gets_no_case(lab, tmp_path):
    (info := tmp_path / "newer/ai_edge_litert-99.dist-info").mkdir(parents=True)
    (info / "METADATA").write_text("Name: ai-edge-litert\nVersion: 99\n")
    lab.add_workers(tmp_path / "one")
    rig = Rig(tmp_path / "rig", MANY)
    words = command("check_row.py", *rig.arguments, "--threads=1", "--cluster", lab.address)
    with subprocess.Popen(words, stderr=subprocess.PIPE, text=True) as client:
        wait_until(lambda: list(rig.root.glob("cache/rows/*/sessions/1.json")))
        client.send_signal(signal.SIGSTOP)
        lab.add_workers(tmp_path / "two", env={"PYTHONPATH": str(info.parent)})
        client.send_signal(signal.SIGCONT)
        assert "are unlike" in client.stderr.read() and client.wait(120) == 0
    assert read_report(rig.merged)["parts"] == 1


@pytest.mark.slow
def test_a_local_cluster_checks_any_graph_and_listens_only_on_loopback():
    table = random_values(40, 5)
    table_graph("model.onnx", external=True, y=table)
    table_reference("reference.npz", y=table)
    step = "check_graph.py", "--graph=model.onnx", "--reference=reference.npz", "--report=r.json"
    with psutil.Popen(command(*step, "--cluster=local")) as client:
        wait_until(lambda: list(Path("cache").glob("rows/*/sessions/1.json")))
        sockets = [c for p in [client, *client.children(True)] for c in p.net_connections()]
        assert client.wait(120) == 0
    assert {c.laddr.ip for c in sockets if c.status == "LISTEN"} == {"127.0.0.1"}
    assert read_report("r.json")["edgeproof"]["rows"]["done"] == 40


@pytest.mark.slow
def test_a_scheduler_that_is_not_there_is_an_error(tmp_path):
    arguments = Rig(tmp_path / "rig").arguments
    result = run_script("check_row.py", *arguments, f"--cluster=tcp://127.0.0.1:{free_port()}")
    assert result.returncode == 2 and "no Dask scheduler answers" in last_line(result)
