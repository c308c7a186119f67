"""A graph is also compared at sizes, and from states, that the user's samples do not hold."""

import os
from pathlib import Path

import pytest
import torch
from onnxruntime import quantization
from torch import nn

from edgeproof import record_reference
from edgeproof.graphs.state import state_by_names
from edgeproof.recording.other_sizes import OtherSizes
from support.bundles import readme_answer
from support.proving import edited
from support.steps import REPO, read_report, run_make, run_script

pytestmark = pytest.mark.slow

MODELS = """
import torch
from torch import nn


class Tagger(nn.Module):
    def __init__(self, longest=1000):
        super().__init__()
        self.front, self.window, self.longest = nn.Linear(8, 8), Window(), longest

    def forward(self, x):
        assert x.shape[1] <= self.longest
        return {"y": self.window(self.front(x))}


class Window(nn.Module):
    def forward(self, x):
        return x[:, -16:].mean(1) if x.shape[1] > 16 else x.mean(1)


class Tracker(nn.Module):
    def __init__(self):
        super().__init__()
        self.front, self.head = nn.Linear(16, 32), nn.Linear(32, 2)

    def forward(self, frame, floor):
        floor = 0.98 * floor + 0.02 * frame
        logits = self.head(self.front(frame - floor).tanh())
        return {"logits": 8 * logits, "floor_out": floor}


def tagger(longest=1000):
    return Tagger(longest), [torch.randn(2, length, 8) for length in (12, 7, 9, 14)]


def short_tagger():
    return tagger(16)


def tracker(follows=True):
    net, floor, cases = Tracker(), torch.zeros(1, 16), []
    for frame in 3 + torch.randn(150, 1, 16):
        cases.append((frame, floor))
        floor = net(frame, floor)["floor_out"].detach() if follows else floor
    return net, cases


def fresh_tracker():
    return tracker(follows=False)
"""


def built(function):
    Path("models.py").write_text(MODELS)
    exec(MODELS, names := {})
    torch.manual_seed(0)
    return names[function]()


def export_tagger(function="tagger"):
    model, cases = built(function)
    names = {"input_names": ["x"], "output_names": ["y"]}
    axes = {"x": {0: "batch", 1: "length"}}
    torch.onnx.export(model, (cases[0],), "g.onnx", dynamic_axes=axes, dynamo=False, **names)
    return model, cases


def export_tracker(change=lambda model: None):
    model, cases = built("tracker")
    change(model)
    names = {"input_names": ["frame", "floor"], "output_names": ["logits", "floor_out"]}
    torch.onnx.export(model, cases[0], "g.onnx", dynamo=False, **names)
    return cases


def check(*flags, script="check_graph.py"):
    done = run_script(script, "--graph=g.onnx", "--report=r.json", "--threads=1", *flags)
    return done.returncode, (report := read_report("r.json"))["edgeproof"], report


def test_a_branch_that_the_trace_froze_is_a_bug_unless_its_sizes_do_not_matter():
    export_tagger()
    code, block, report = check("--model=models.py:tagger")
    assert (code, block["finding"], report["sizes"]["length"]["wrong"]) == (1, "bug", [58])
    assert "x [2, 58, 8]" in block["conclusion"] and 1 in report["sizes"]["batch"]["compared"]
    assert check("--model=models.py:tagger", script="locate_fault.py")[2]["modules"] == ["window"]

    code, _, report = check("--model=models.py:tagger", "--sizes=length=2..16")
    assert code == 0 and {2, 16} <= set(report["sizes"]["length"]["compared"])
    assert (
        "no free axis 'width'" in check("--model=models.py:tagger", "--sizes=width=3")[1]["message"]
    )


def test_a_size_that_the_model_refuses_is_left_out_and_the_bundle_states_the_others():
    export_tagger("short_tagger")
    assert run_make("bundle", "GRAPH=g.onnx", "MODEL=models.py:short_tagger").returncode == 0
    sizes = read_report("results/g/bundle/manifest.json")["metadata"]["sizes"]
    assert 58 in sizes["length"]["refused_by_model"] and max(sizes["length"]["compared"]) <= 16
    assert "Sizes compared: batch 1, 2, 3" in Path("results/g/bundle/README.md").read_text("utf-8")


def test_a_recorded_reference_brings_other_sizes_and_one_without_them_states_its_own():
    model, cases = export_tagger()
    record_reference(model, cases, "ref.npz")
    assert check("--reference=ref.npz")[1]["finding"] == "bug"
    Path("ref.unseen.npz").unlink()
    code, block, report = check("--reference=ref.npz")
    assert (code, report["sizes"]["length"]["compared"]) == (0, [7, 9, 12, 14])
    assert any("ref.unseen.npz is gone" in note for note in block["notes"])


def test_a_size_at_which_only_the_graph_raises_is_named_and_fails_only_within_sizes():
    class Frozen(nn.Linear):
        def forward(self, x):
            return super().forward(x).reshape(int(x.shape[0]), 2, 4)

    model, cases = Frozen(8, 8), list(torch.randn(4, 2, 8))
    names = {"input_names": ["x"], "output_names": ["y"]}
    torch.onnx.export(
        model, (cases[0],), "g.onnx", dynamic_axes={"x": {0: "batch"}}, dynamo=False, **names
    )
    record_reference(model, cases, "ref.npz", **names)
    code, _, report = check("--reference=ref.npz")
    assert (code, report["sizes"]["batch"]["refused_by_graph"]) == (0, [1, 3])
    assert check("--reference=ref.npz", "--sizes=batch=1..2")[1]["finding"] == "bug"


CRASHES_ON_ONE_ROW = """
import os
from edgeproof.backends.onnx.session import OnnxSession
run = OnnxSession.run
OnnxSession.run = lambda self, feed: os.abort() if len(feed["x"]) == 1 else run(self, feed)
"""


def test_a_size_at_which_the_runtime_crashes_is_named_too(monkeypatch):
    record_reference(*export_tagger("short_tagger"), "ref.npz")
    Path("sitecustomize.py").write_text(CRASHES_ON_ONE_ROW)
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([os.getcwd(), str(REPO / "lib")]))
    code, _, report = check("--reference=ref.npz")
    assert (code, report["sizes"]["batch"]) == (
        0,
        {**report["sizes"]["batch"], "refused_by_graph": [1]},
    )
    assert 3 in report["sizes"]["batch"]["compared"]
    assert check("--reference=ref.npz", "--sizes=batch=1..2")[1]["finding"] == "bug"


def test_tied_axes_stay_in_step_and_a_mask_gets_no_holes():
    def sample(length):
        mask = (torch.arange(length) < torch.tensor([[length], [2]])).long()
        return {"ids": torch.randint(2, 50, (2, length)), "mask": mask}

    feeds = [next(feeds) for feeds in OtherSizes([sample(5), sample(8)]).tries()]
    assert {tuple(feed["ids"].shape) for feed in feeds} == {(1, 5), (3, 5), (2, 2), (2, 9), (2, 34)}
    for feed in feeds:
        assert feed["ids"].shape == feed["mask"].shape and (feed["mask"].diff() <= 0).all()


@pytest.mark.parametrize(
    ("inputs", "outputs", "state"),
    [
        ("x h c", "y hn cn", {"hn": "h", "cn": "c"}),
        ("x h0", "y next_h", {"next_h": "h0"}),
        ("input state", "output stateN", {"stateN": "state"}),
        ("x input_state", "y output_state", {"output_state": "input_state"}),
        (
            "x in_cache0 state_in_1",
            "y out_cache0 state_out_1",
            {"out_cache0": "in_cache0", "state_out_1": "state_in_1"},
        ),
        ("picture level", "picture_out", {}),
        ("noisy level", "clean mask", {}),
    ],
)
def test_state_is_known_by_its_names_and_never_by_a_shape_alone(inputs, outputs, state):
    assert state_by_names(*(dict.fromkeys(x.split(), (1, 8)) for x in (inputs, outputs))) == state


def test_cases_that_still_hold_their_gradients_are_recorded():
    model, cases = built("fresh_tracker")
    record_reference(
        model, [(frame, floor.requires_grad_()) for frame, floor in cases[:4]], "ref.npz"
    )
    assert Path("ref.unseen.npz").exists()


def test_a_state_that_is_zero_in_every_sample_hides_nothing():
    def forgets(model):
        forward = model.forward
        model.forward = lambda frame, floor: forward(frame, floor * 0.5)

    export_tracker(forgets)
    assert check("--model=models.py:fresh_tracker", "--state=none")[0] == 0
    assert check("--model=models.py:fresh_tracker")[1]["finding"] == "bug"


def test_a_state_that_stalls_is_too_coarse_though_each_step_holds():
    feeds = iter([{"frame": a.numpy(), "floor": b.numpy()} for a, b in export_tracker()])
    assert check("--model=models.py:tracker")[2]["stream"]["steps"] == 150

    class Reader(quantization.CalibrationDataReader):
        def get_next(self):
            return next(feeds, None)

    quantization.quantize_static("g.onnx", "g.onnx", Reader(), reduce_range=True)
    with_a_coarse_state()
    assert (
        check(
            "--model=models.py:tracker",
            "--max-drop=10",
            "--state=none",
            "--meaning=floor_out=intermediate",
        )[0]
        == 0
    )
    _, block, report = check("--model=models.py:tracker", "--max-drop=10")
    assert block["finding"] == "too_coarse" and "on its own state" in block["conclusion"]
    assert report["scores"]["output"] == "logits" and report["scores"]["samples"] < 50

    Path("results").mkdir(exist_ok=True)
    Path("r.json").rename("results/r.json")
    assert run_script("render_report.py").returncode == 0
    assert "Error along the stream" in Path("results/report.html").read_text("utf-8")


def with_a_coarse_state():
    """Its steps become larger than what one frame adds to it."""
    with edited("g.onnx") as (_, stored):
        stored["floor_out_scale"] *= 16


def test_a_static_recipe_keeps_the_state_in_sixteen_bits():
    export_tracker()
    flags = "--model=models.py:tracker", "--max-drop=10", "--recipe=static", "--output=q.onnx"
    code, block, _ = check(*flags, script="quantize_graph.py")
    assert (code, block["finding"]) == (0, "same")
    with edited("q.onnx") as (_, stored):
        assert stored["floor_out_zero_point"].dtype == "uint16"
        assert stored["frame_zero_point"].dtype == "uint8"


def test_a_stream_is_qualified_and_its_readme_runs_one():
    built("tracker")
    done = run_make("qualify", "MODEL=models.py:tracker", "NAME=t", "MAX_DROP=10", "VARIANT=int8")
    assert done.returncode == 0
    bundle = Path("results/t", read_report("results/t/qualify.json")["variants"][-1]["bundle"])
    assert read_report(bundle / "manifest.json")["metadata"]["state"] == {"floor_out": "floor"}
    assert read_report(bundle / "manifest.json")["metadata"]["sizes"]["batch"]["compared"] == [1, 3]
    assert [list(step) for step in readme_answer(bundle)] == [["logits"]] * 3
