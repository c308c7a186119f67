from pathlib import Path

import numpy as np
import pytest
from onnx import helper

from edgeproof.backends.registry import read_graph
from edgeproof.storage.files import sha256_file
from flows.figures.cost import Cost
from flows.quantize.search import _leanest_first
from flows.quantize.trial import Trial, TrialOutcome
from support.graphs import random_values, save_graph, value
from support.steps import last_line, read_report, run_make, run_script

pytestmark = pytest.mark.slow

WIDTH = 48
OUTPUT = Path("out/small.onnx")


def chain(count, fragile=()):
    """Square layers. A fragile one has huge weights on a dead input, which no scale survives."""
    weights = [np.linalg.qr(random_values(WIDTH, WIDTH, seed=seed))[0] for seed in range(count)]
    for place in fragile:
        weights[place][0] = 1e4
    for weight in weights[:-1]:
        weight[:, 0] = 0
    return weights


def inputs(seed):
    return random_values(3, 4, WIDTH, seed=seed) * np.float32(np.arange(WIDTH) > 1)


def write_job(weights, search=None, held_out=None, external=False):
    names = ["x", *(f"h{n}" for n in range(1, len(weights))), "y"]
    save_graph(
        "float.onnx",
        [
            helper.make_node("MatMul", [a, f"w{n}"], [names[n + 1]])
            for n, a in enumerate(names[:-1])
        ],
        [value("x", np.float32, ["batch", WIDTH])],
        [value("y", np.float32, ["batch", WIDTH])],
        {f"w{n}": weight for n, weight in enumerate(weights)},
        external,
    )
    for name, given, seed in (("search", search, 101), ("held_out", held_out, 102)):
        arrays = {}
        for n, x in enumerate(inputs(seed) if given is None else given):
            arrays[f"{name}{n}_x"] = x
            for weight in weights:
                x = x @ weight
            arrays[f"{name}{n}_y"] = x
        np.savez(name, **arrays)


def quantize(*flags):
    files = "--graph float.onnx --search search.npz --held-out held_out.npz --report r.json"
    return run_script(
        "quantize_graph.py",
        *files.split(),
        "--output",
        OUTPUT,
        "--threads=1",
        "--meaning=y=values",
        *flags,
    )


def test_the_smallest_recipe_that_holds_is_published_and_not_searched_for_twice():
    write_job(chain(3), external=True)
    assert quantize().returncode == 0

    report = read_report("r.json")
    assert (report["recipe"], report["float_layers"], len(report["trials"])) == ("dynamic", [], 1)
    assert read_graph(OUTPUT).share("int8") > 0.9 and report["size_ratio"] < 0.5
    assert {"path": OUTPUT.as_posix(), "sha256": sha256_file(OUTPUT), "bytes": report["bytes"]} in (
        report["edgeproof"]["outputs"]
    )
    OUTPUT.write_bytes(b"spoiled")
    assert "cases:" not in quantize().stderr.replace("held-out cases:", "")
    check = "--reference=held_out.npz", "--precision=int8", "--report=c.json", "--logits"
    assert run_script("check_graph.py", "--graph", OUTPUT, *check).returncode == 0


def test_a_recipe_that_only_just_passes_is_passed_over():
    write_job(chain(3))
    assert quantize("--min-row-snr-db=36").returncode == 0

    report = read_report("r.json")
    (snr,) = [c for c in report["trials"][2]["checks"] if c["name"] == "worst_row_snr_db"]
    assert 36 < snr["observed"] < 42 and report["recipe"] == "blocks-6"


def test_for_speed_the_first_recipe_that_holds_is_taken_and_no_timing_decides():
    write_job(chain(3))
    assert quantize("--goal=speed").returncode == 0
    assert [trial["recipe"] for trial in read_report("r.json")["trials"]] == ["smooth"]


def test_for_memory_only_a_difference_past_the_noise_changes_the_order():
    trials = [Trial("", [], TrialOutcome(True), Cost(None, mb << 20)) for mb in (130, 105, 100)]
    assert _leanest_first(trials) == [*trials[1:], trials[0]]


def test_a_graph_that_needs_more_memory_than_fp32_is_not_chosen_for_speed():
    write_job(chain(1))
    Path("fp32.json").write_text('{"cost": {"peak_memory_bytes": 1, "latency_ms": 1, "bytes": 1}}')
    search = "--goal=speed", "--precision=int4", "--fp32-report=fp32.json", "--max-drop=50"
    assert quantize(*search).returncode == 1
    assert read_report("r.json")["edgeproof"]["finding"] == "no_gain"


def test_make_quantizes_a_graph_with_one_reference():
    write_job(chain(1))
    result = run_make("quantize", "GRAPH=float.onnx", "REFERENCE=held_out.npz", "MAX_DROP=25")
    report = read_report("results/float/quantize_int8.json")
    assert result.returncode == 0 and report["proof"]["proven"] and report["scores"]["samples"] == 8
    assert read_graph(Path("results/float/float_int8.onnx")).precision == "int8"


def test_only_the_fragile_layer_of_a_litert_graph_stays_in_float():
    import torch

    from flows.models.parts import as_module
    from flows.toolchains.litert import litert_export

    write_job(weights := chain(4, fragile=[2]))
    layers = torch.nn.Sequential(*(torch.nn.Linear(WIDTH, WIDTH, bias=False) for _ in weights))
    layers.load_state_dict({f"{n}.weight": torch.tensor(w.T) for n, w in enumerate(weights)})
    module = as_module(lambda x: {"y": layers(x)}, layers)
    litert_export.export(module, {"x": torch.ones(4, WIDTH)}, Path("float.tflite"))
    assert quantize("--graph=float.tflite", "--output=q.tflite", "--goal=speed").returncode == 0
    (kept,) = read_report("r.json")["float_layers"]
    assert "Linear_2" in kept and 0.7 < read_graph(Path("q.tflite")).share("int8") < 0.8


def test_a_recipe_is_taken_by_its_name_and_int4_has_its_own():
    write_job(chain(1))
    assert quantize("--goal=speed", "--recipe=blocks").returncode == 0
    assert read_report("r.json")["recipe"] == "blocks"
    assert "Choose of" in last_line(quantize("--recipe=nbits4-32"))
    assert quantize("--precision=int4").returncode == 0 and read_graph(OUTPUT).precision == "int4"


def test_only_the_fragile_layers_stay_in_float():
    write_job(chain(7, fragile=[2, 5]))
    assert quantize().returncode == 0

    report = read_report("r.json")
    assert sorted(report["float_layers"]) == ["w2", "w5"]
    # In the graph's own order, six layers would have been needed at first.
    assert max(len(trial["float_layers"]) for trial in report["trials"]) <= 4


def test_if_nothing_holds_nothing_is_published():
    write_job(chain(2, fragile=[0, 1]))
    result = quantize()
    assert result.returncode == 1 and "Nothing is published" in result.stderr
    assert not OUTPUT.exists()


def test_a_choice_that_fails_on_the_held_out_cases_gives_way_to_the_next_in_order():
    weights, unlike = chain(1), inputs(102)
    weights[0][1] *= 1e-2
    unlike[..., 1] = 300  # an outlier, which one scale for the whole input does not survive
    write_job(weights, held_out=unlike)
    assert quantize("--recipe", "dynamic", "blocks-16").returncode == 0
    report, published = read_report("r.json"), OUTPUT.read_bytes()
    assert (report["recipe"], report["tried"]) == ("blocks-16", 2)
    assert [trial["passed"] for trial in report["trials"]] == [True, True]
    assert quantize("--recipe=dynamic").returncode == 1 and OUTPUT.read_bytes() == published


def test_a_float_graph_that_misses_the_reference_is_blamed_itself():
    write_job(chain(2))
    sound = Path("float.onnx").read_bytes()
    write_job(chain(3))
    Path("float.onnx").write_bytes(sound)
    result = quantize()
    assert result.returncode == 2 and "float.onnx itself misses" in last_line(result)


def test_one_shared_row_is_an_error():
    held_out = inputs(102)
    held_out[2, 3] = inputs(101)[1, 0]
    write_job(chain(1), held_out=held_out)
    result = quantize()
    assert result.returncode == 2 and not OUTPUT.exists()
    assert "row 3 of case 'held_out2' of held_out.npz is row 0 of case 'search1'" in result.stderr


@pytest.mark.parametrize("name", ["float.onnx", "search.npz"])
def test_an_input_is_never_overwritten(name):
    write_job(chain(1))
    before = Path(name).read_bytes()
    assert quantize("--output", name).returncode == 2
    assert Path(name).read_bytes() == before


@pytest.mark.parametrize(
    "name", ["float.onnx", "held_out.npz", "float.onnx.data"], ids=["graph", "reference", "weights"]
)
def test_a_file_cut_in_half_is_refused(name):
    write_job(chain(1), external=True)
    content = Path(name).read_bytes()
    Path(name).write_bytes(content[: len(content) // 2])
    result = quantize()
    assert result.returncode == 2 and name.removesuffix(".data") in last_line(result)


def test_16_bit_ranges_have_room_for_larger_inputs_and_a_clip_keeps_its_bounds():
    weight = chain(1)[0]
    nodes = [
        helper.make_node("MatMul", ["x", "w"], ["h"]),
        helper.make_node("Clip", ["h", "low", "high"], ["c"]),
        helper.make_node("MatMul", ["c", "w"], ["y"]),
    ]
    ends = [[value(name, np.float32, ["batch", WIDTH])] for name in "xy"]
    bounds = {"low": np.float32(0), "high": np.float32(1.5)}
    save_graph("float.onnx", nodes, *ends, {"w": weight, **bounds})
    for name, cases in (("search", inputs(101)), ("held_out", np.float32(1.5) * inputs(102))):
        outputs = {f"{name}{n}_y": (x @ weight).clip(0, 1.5) @ weight for n, x in enumerate(cases)}
        np.savez(name, **outputs, **{f"{name}{n}_x": x for n, x in enumerate(cases)})
    assert quantize("--precision=a16w8").returncode == 0
    assert read_report("r.json")["proof"]["proven"]
