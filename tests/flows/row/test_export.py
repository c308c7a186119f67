import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from flows.row.rope import rope_parameters, rope_tables
from flows.sources.families import FAMILIES, Config
from support import row_models
from support.steps import failed_checks, last_line, read_report, run_make, run_script

TEXTS = (
    "A short one.\nAnother, somewhat longer record.\nx\n12 + 30 = 42\nZwölf Äpfel\nup\ndown\nleft\n"
)
TEXTS += (
    "A record that is long enough to cross the first chunk of the delta rule, and then go on.\n"
)
MERGED = "results/cpu_check_L96.json"


def cpu_check(*variables):
    Path("my texts.txt").write_text(TEXTS, encoding="utf-8")
    return run_make("cpu-check", "L=96", "MODEL=model", "RECORDS=my texts.txt", *variables)


def test_every_supported_family_has_a_tiny_model():
    assert row_models.FAMILIES.keys() == {n for n, f in FAMILIES.items() if f.has_prefill_graph}


@pytest.mark.sweep("gemma3")
@pytest.mark.slow
@pytest.mark.parametrize("family", [name for name in FAMILIES if FAMILIES[name].has_prefill_graph])
def test_each_family_is_exported_and_passes_fully_delegated(family):
    row_models.save_model("model", family, dtype="bfloat16", shard_size="60KB")
    assert cpu_check().returncode == 0
    report = read_report(MERGED)
    assert report["edgeproof"]["placement"]["node_share"] == 1 and report["head_scored"]
    assert report["hidden_max_abs_vs_torch_check"] < 1e-3
    assert any(row["packed"] for row in report["rows"]) == (family != "qwen3_5_text")


@pytest.mark.sweep("int8")
@pytest.mark.slow
@pytest.mark.parametrize("precision", ["fp16", "int8"])
def test_smaller_weights_pass_their_own_gates_and_fail_those_of_fp32(precision):
    row_models.save_model("model")
    assert cpu_check(f"PRECISION={precision}").returncode == 0
    graph = read_report(MERGED)["tflite"]
    assert run_script("check_row.py", "--tflite", graph, "--precision=fp32").returncode == 1
    assert {"worst_token_snr_db", "share_of_fp32_weights"} <= set(failed_checks(MERGED))


@pytest.mark.slow
def test_a_layer_that_differs_is_named_and_an_unchanged_rerun_does_no_work():
    row_models.save_model("model")
    first, again = cpu_check(), cpu_check()
    assert (first.returncode, again.returncode) == (0, 0)
    assert "exporting" not in again.stderr and read_report(MERGED)["parts"] == 1

    shutil.copytree("model", "planted")
    weights = load_file("planted/model.safetensors")
    weights["model.layers.1.mlp.down_proj.weight"] *= 1.002
    save_file(weights, "planted/model.safetensors", {"format": "pt"})
    export = run_script("export_row.py", "--model=planted", "--length=96", "--output=bad.tflite")
    assert export.returncode == 1 and "wrapper_worst_token_snr_db" in last_line(export)
    assert run_script("check_row.py", "--tflite=bad.tflite").returncode == 1
    assert run_make("locate").returncode == 0
    assert read_report("results/locate.json")["culprits"] == ["layer 1"]


HUGE = {"model_type": "llama", "hidden_size": 16384, "intermediate_size": 53248}
HUGE |= {"num_hidden_layers": 126, "vocab_size": 128256}


@pytest.mark.parametrize(
    "config, reason",
    [
        ({"model_type": "mamba"}, "the family 'mamba' is not supported"),
        (HUGE, "GiB of memory"),
        ({**HUGE, "rope_scaling": {"type": "longrope"}}, "rope type 'longrope'"),
        ({**HUGE, "quantization_config": {"bits": 4}}, "sets quantization_config"),
    ],
)
def test_what_cannot_be_exported_is_refused_from_its_config_alone(config, reason):
    Path("model").mkdir()
    Path("model/config.json").write_text(json.dumps(config))
    result = cpu_check()
    assert result.returncode == 2 and reason in result.stderr and not Path("ref").exists()


def test_a_reference_made_elsewhere_is_never_recorded_over(rig):
    before = (rig.root / "ref/records_ref.json").read_bytes()
    result = run_script("record_rows.py", "--root", rig.root, "--model", rig.root / "model")
    assert result.returncode == 2 and "was not recorded by edgeproof" in last_line(result)
    assert (rig.root / "ref/records_ref.json").read_bytes() == before


@pytest.mark.parametrize(
    "scaling",
    [
        None,
        {"rope_type": "linear", "factor": 8.0},
        {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512},
        {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512, "mscale": 1.0,
         "mscale_all_dim": 0.7},
        {"rope_type": "llama3", "factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0,
         "original_max_position_embeddings": 512},
    ],
)  # fmt: skip
def test_rope_tables_agree_with_transformers(scaling):
    import torch
    from transformers.models.llama import modeling_llama as llama

    values = {"head_dim": 64, "max_position_embeddings": 2048, "rope_theta": 5e5}
    values |= {"rope_scaling": scaling}
    ours = rope_parameters(Config(Path(), {"model_type": "llama", **values}))[""]
    rotary = llama.LlamaRotaryEmbedding(llama.LlamaConfig(**values))
    theirs = rotary(torch.ones(1), torch.arange(1024)[None])
    for table, expected in zip(rope_tables(ours, 1024, 64), theirs, strict=True):
        np.testing.assert_allclose(table, expected[0], atol=1e-5)
