import signal
from contextlib import closing
from pathlib import Path

import numpy as np
import psutil
import pytest
from onnx import helper

from edgeproof.backends.options import RunOptions
from edgeproof.backends.registry import read_graph
from edgeproof.errors import StepError
from edgeproof.running import workers
from edgeproof.running.runner import Runner, RunRefused
from edgeproof.running.runtime_process import SpareProcess
from edgeproof.running.workers import Follows, LocalWorker, Run, Schedule, Session
from edgeproof.storage.store import CaseKey
from support.graphs import random_values, save_graph, table_graph, value
from support.row_rig import write_graph

FEED = {name: np.ones((1, 16, 8), "f4") for name in ("embeds", "cos", "sin")}
FEED["valid"] = np.ones((1, 16), "f4")


@pytest.fixture
def runner():
    with Runner(read_graph(write_graph("row.tflite")), RunOptions(), Path("log")) as loaded:
        yield loaded


@pytest.mark.parametrize("how, reason", [("SIGSEGV", "crashed"), ("SIGSTOP", "within 0.5 s")])
def test_a_runtime_that_crashes_or_hangs_is_an_error(runner, how, reason):
    runner._time_limit_s = 0.5
    psutil.Process(runner._process.child.pid).send_signal(getattr(signal, how))
    with pytest.raises(StepError, match=reason):
        runner.run({**FEED, "embeds": np.ones(10**6, "f4")})  # more than a pipe holds


def test_a_crash_on_an_accelerator_does_not_blame_the_file():
    graph = read_graph(write_graph("row.tflite"))
    with Runner(graph, RunOptions(provider="npu"), Path("log")) as runner:
        psutil.Process(runner._process.child.pid).send_signal(signal.SIGSEGV)
        with pytest.raises(StepError, match="passes with no PROVIDER"):
            runner.run(FEED)


def test_feeds_that_litert_would_take_as_garbage_are_refused(runner):
    short, raw = FEED["cos"][:, :8], FEED["cos"].astype("i4")
    for feed in ({**FEED, "cos": short}, {**FEED, "cos": raw}, {"cos": FEED["cos"]}):
        with pytest.raises(RunRefused):
            runner.run(feed)
    assert runner.run(FEED).outputs["hidden"].shape == (1, 16, 8)


def test_quick_runs_go_in_batches_and_each_gets_its_own_result_or_refusal(monkeypatch):
    table = random_values(6, 3)
    graph = read_graph(table_graph("table.onnx", y=table))
    rows = [99 if n in (150, 151) else n % 6 for n in range(300)]
    runs = [Run([], {"index": np.array(row)}.copy) for row in rows]
    monkeypatch.setattr(workers, "_QUICK_S", 1)
    batches, run_some = [], Runner.run_some
    monkeypatch.setattr(Runner, "run_some", lambda *given: batches.append(1) or run_some(*given))

    with closing(LocalWorker(graph, RunOptions(), Schedule(), Path())) as worker:
        outcomes = list(worker.compute(runs, lambda: Session(1, Path("run.log"), {})))
    assert [run for run, _, _ in outcomes] == runs and 0 < len(batches) < 100
    for row, (_, result, _) in zip(rows, outcomes, strict=True):
        if row < len(table):
            assert np.array_equal(result.outputs["y"], table[row])
        else:
            assert isinstance(result, RunRefused)


def process_that_ran(spare, value, options=None):
    graph = read_graph(table_graph(f"{value}.onnx", y=np.full((2, 3), value, "f4")))
    with Runner(graph, options or RunOptions(), Path(f"{value}.log"), spare=spare) as runner:
        assert (runner.run({"index": np.array(1)}).outputs["y"] == value).all()
        return runner._process.child.pid


def test_small_graphs_take_turns_in_one_process_which_ends_with_them():
    with SpareProcess() as spare:
        first = process_that_ran(spare, 1)
        flushing = RunOptions(session_config={"session.set_denormal_as_zero": "1"})
        assert not psutil.pid_exists(process_that_ran(spare, 2, flushing))
        assert process_that_ran(spare, 3) == first
    assert not psutil.pid_exists(first)


def test_a_process_that_has_grown_is_not_kept(monkeypatch):
    monkeypatch.setattr("edgeproof.running.runner._MOST_IDLE_BYTES", 1 << 20)
    with SpareProcess() as spare:
        assert not psutil.pid_exists(process_that_ran(spare, 1))


@pytest.mark.parametrize("state", [{"y": "x"}, {}], ids=["in the child", "converted between"])
def test_a_stream_in_batches_carries_its_state_also_past_a_step_that_is_stored(state, monkeypatch):
    add = helper.make_node("Add", ["x", "step"], ["y"])
    ends = [value("x", "f4"), value("step", "f4")], [value("y", "f4")]
    graph = read_graph(save_graph("sum.onnx", [add], *ends))
    monkeypatch.setattr(workers, "_QUICK_S", 1)
    stored = {-1: np.float32([0]), 100: np.float32([-7])}

    def run_of(n):
        given = {"step": np.float32([n])}
        follows = Follows(CaseKey(str(n - 1), ""), state, given.copy)
        return Run([CaseKey(str(n), "")], lambda: given | {"x": stored[n - 1]}, follows=follows)

    runs = [run_of(n) for n in range(200) if n not in stored]
    with closing(LocalWorker(graph, RunOptions(), Schedule(), Path())) as worker:
        for run, result, _ in worker.compute(runs, lambda: Session(1, Path("run.log"), {})):
            stored[int(run.keys[0].id)] = result.outputs["y"]
    assert (stored[99], stored[199]) == (sum(range(100)), sum(range(101, 200)) - 7)
