"""Decoders of other exporters and families, and graphs whose cache is not understood."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper

from edgeproof.backends.registry import read_decoder
from edgeproof.errors import StepError
from flows.inputs.texts import read_texts
from support import decoders
from support.bundles import readme_answer
from support.dask_lab import dask_lab
from support.decoders import check, copied
from support.graphs import save_graph, value
from support.ssh_host import ssh_lab
from support.steps import failed_checks, read_report, run_make, run_script
from support.webgpu import webgpu_env


def export_with_positions(folder, path):
    """As optimum does: the model's own layers, with position_ids and a mask."""
    import torch
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
    names = [f"{n}.{kind}" for n in range(3) for kind in ("key", "value")]

    class Step(torch.nn.Module):
        def forward(self, ids, mask, positions, past):
            cache = transformers.DynamicCache(list(zip(past[::2], past[1::2], strict=True)))
            out = self.model(ids, attention_mask=mask, position_ids=positions, cache=cache)
            return out.logits, *(
                x for layer in out.cache.layers for x in (layer.keys, layer.values)
            )

    (step := Step()).model = model
    ids, any_size = torch.arange(3)[None], torch.export.Dim.DYNAMIC
    torch.onnx.export(
        step.eval(),
        (
            ids,
            torch.ones(1, 8, dtype=torch.long),
            ids + 5,
            [torch.randn(1, 2, 5, 16) for _ in names],
        ),
        path,
        input_names=[
            "input_ids",
            "attention_mask",
            "position_ids",
            *(f"past_key_values.{n}" for n in names),
        ],
        output_names=["logits", *(f"present.{n}" for n in names)],
        dynamic_shapes=({1: any_size}, {1: any_size}, {1: any_size}, [{2: any_size}] * len(names)),
    )


@pytest.mark.long
@pytest.mark.slow
def test_a_decoder_with_position_ids_passes_also_with_dynamic_quantization(chat_model, reference):
    import onnxruntime
    from onnxruntime.quantization import quantize_dynamic

    export_with_positions(chat_model, "m.onnx")
    assert check("m.onnx", reference, "--precision", "fp32")[0] == 0
    model = onnx.load("m.onnx")
    del model.graph.value_info[:]
    quantize_dynamic(
        model, "q.onnx", op_types_to_quantize=["MatMul"], per_channel=True, reduce_range=True
    )
    assert check("q.onnx", reference, "--precision", "int8")[0] == 0
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = "fused.onnx"
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    onnxruntime.InferenceSession("q.onnx", options)
    code, report = check("fused.onnx", reference, "--precision", "int8")
    assert code == 0 and "DynamicQuantizeMatMul" in report["graph"]["operators"]
    shutil.rmtree("cache")
    assert check("q.onnx", reference, "--precision", "int8", fault="position")[0] == 1


@pytest.mark.long
@pytest.mark.slow
def test_the_two_graphs_of_transformers_exporter_pass_and_are_bundled(chat_model):
    import torch
    import transformers
    from transformers.exporters import OnnxConfig, OnnxExporter

    model = transformers.AutoModelForCausalLM.from_pretrained(chat_model)
    inputs = {
        "input_ids": torch.arange(16).reshape(2, 8),
        "attention_mask": torch.ones(2, 8).long(),
    }
    parts = OnnxExporter().export_for_generation(model, inputs, config=OnnxConfig(dynamic=True))
    parts.save_pretrained(".")
    assert run_make("bundle", "GRAPH=decode.onnx", f"MODEL={chat_model}").returncode == 0
    assert "prefill.onnx" in read_report("results/decode/bundle/manifest.json")["files"]
    assert run_make("verify", "GRAPH=decode.onnx", "ARGS=--run").returncode == 0


@pytest.mark.long
@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "runtime"), [("qwen3", "litert"), ("qwen3", "onnx"), ("gemma3_text", "litert")]
)
def test_other_families_pass(family, runtime):
    model = decoders.save_chat_model("tiny", family)
    assert run_make("decode-check", f"MODEL={model}", f"RUNTIME={runtime}").returncode == 0
    assert read_report(f"results/tiny/decode_{runtime}_int8.json")["not_checked"] == []


def test_an_fp16_cache_holds_on_webgpu_and_a_stale_one_fails(chat_model, monkeypatch):
    for name, setting in webgpu_env().items():
        monkeypatch.setenv(name, setting)
    builder = sys.executable, "-m", "onnxruntime_genai.models.builder"
    subprocess.run(
        [*builder, "-i", chat_model, "-o", "g", "-p", "fp16", "-e", "webgpu"], check=True
    )
    # On software Vulkan, the provider's attention is wrong for longer prompts.
    flags = "--precision=fp16", "--provider=webgpu", "--context=28"
    code, report = check("g", chat_model, *flags)
    assert code == 0 and report["edgeproof"]["placement"]["device"]
    shutil.rmtree("cache")
    assert check("g", chat_model, *flags, fault="stale")[0] == 1
    assert "own_prefill_kl" in failed_checks("r.json")


@pytest.mark.slow
def test_a_model_with_sliding_layers_and_a_dated_template_is_bundled_and_used():
    import transformers

    dated = "{{ strftime_now('%Y') }}" + decoders.TEMPLATE
    model = decoders.save_chat_model("tiny", "gemma3_text", dated)
    assert run_make("qualify", f"MODEL={model}", "VARIANT=fp32").returncode == 0
    report = read_report("results/tiny/decode_onnx_fp32.json")
    assert None in [tensor["slots"] for tensor in report["layout"]["cache"]]
    assert report["not_checked"] == ["a padded batch"]  # which its operator refuses

    chat = [{"role": "user", "content": "What is the capital of France?"}]
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    asked = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    library = transformers.AutoModelForCausalLM.from_pretrained(model)
    ids = library.generate(**asked, max_new_tokens=24, do_sample=False)[
        0, asked.input_ids.shape[1] :
    ]
    ours = readme_answer("results/tiny/qualify_onnx/bundle_fp32")
    start = tokenizer.decode(ids, skip_special_tokens=True).encode("ascii", "ignore")
    assert start and ours.encode("ascii", "ignore").startswith(start)


@pytest.mark.long
@pytest.mark.slow
def test_a_model_that_an_exporter_does_not_take_is_one_clear_error():
    model = decoders.save_chat_model("tiny")
    config = model / "config.json"
    config.write_text(config.read_text().replace("LlamaForCausalLM", "UnheardOfForCausalLM"))
    result = run_script("export_decode.py", "--model", model, "--runtime", "onnx")
    assert result.returncode == 2 and "try the other RUNTIME" in result.stderr


def test_a_host_with_no_torch_and_no_engine_checks_the_graph_and_says_what_is_left(
    exported, chat_model, tmp_path_factory
):
    graph = copied(exported("onnx", "int4"))
    with ssh_lab(tmp_path_factory.mktemp("lab")) as lab:
        for engine in lab.python.parents[1].glob("lib/*/site-packages/onnxruntime_genai*"):
            engine.unlink()
        host = "MAC_HOST=mac", f"MAC_PYTHON={lab.python}", f"SSH_CONFIG={lab.config}"
        assert (
            run_make(
                "decode-check", f"GRAPH={graph.parent}", f"MODEL={chat_model}", *host
            ).returncode
            == 0
        )
    block = read_report("results/mac/copy/decode_onnx_int4.json")["edgeproof"]
    assert "torch" not in block["env"]["packages"]
    assert "onnxruntime-genai is not installed" in block["message"]
    assert not list(lab.home.rglob("*.safetensors"))


def test_a_cluster_runs_the_cache_the_cases_and_the_noise(exported, reference, tmp_path):
    with dask_lab(tmp_path) as lab:
        lab.add_workers("a", "b")
        assert check(exported("onnx", "int4"), reference, "--cluster", lab.address)[0] == 0
    sessions = list(Path("cache/rows").rglob("sessions/*.json"))
    assert sum("worker" in read_report(path) for path in sessions) >= 3


def decoder_with(inputs, outputs=("logits", "present.0.key"), past=("b", 2, "n", 8), tokens="t"):
    shapes = {"input_ids": ["b", tokens], "past.0.key": past}
    tensors = [value(n, "i8" if n == "input_ids" else "f4", shapes.get(n)) for n in inputs]
    nodes = [helper.make_node("Identity", [inputs[-1]], [name]) for name in outputs]
    return save_graph("decode.onnx", nodes, tensors, [value(name, "f4") for name in outputs])


@pytest.mark.parametrize(
    ("graph", "cause"),
    [
        (
            {"inputs": ["pixels", "past.0.key"]},
            "no input takes token ids or their embeddings .found: pixels, 1 cache",
        ),
        ({"inputs": ["input_ids"]}, "no input holds past keys"),
        ({"inputs": ["input_ids", "conv_state", "past.0.key"]}, "what the input conv_state takes"),
        (
            {"inputs": ["input_ids", "past.0.key"], "outputs": ["logits"]},
            "not both taken and given",
        ),
        (
            {"inputs": ["input_ids", "past.0.key"], "outputs": ["present.0.key"]},
            "no output holds logits",
        ),
        (
            {"inputs": ["input_ids", "past.0.key"], "past": (1, 2, "n", "d")},
            "genai_config.json beside",
        ),
        ({"inputs": ["input_ids", "past.0.key"], "tokens": 4}, "4 tokens a call"),
    ],
)
def test_a_cache_that_is_not_understood_is_refused_with_what_was_found(graph, cause):
    with pytest.raises(StepError, match=cause):
        read_decoder(decoder_with(**graph))


@pytest.mark.parametrize("content", [b"", b"LITERTLM", b"LITERTLM" + bytes(range(200)), b"x" * 99])
def test_a_damaged_package_is_refused(content):
    Path("m.litertlm").write_bytes(content)
    with pytest.raises(StepError, match=r"m\.litertlm is cut short"):
        read_decoder(Path("m.litertlm"))


def test_a_reference_that_is_not_the_graphs_is_refused(exported, known_reference):
    np.savez("other.npz", x=np.zeros(1))
    for reference, cause in (
        (known_reference, "288 logits, and the model 256"),
        ("other.npz", "no reference"),
    ):
        code, report = check(exported("onnx", "fp32"), reference)
        assert code == 2 and cause in report["edgeproof"]["message"]


def test_an_export_never_replaces_a_folder_of_the_users(chat_model):
    Path("mine").mkdir()
    Path("mine/notes.txt").touch()
    flags = "--model", chat_model, "--runtime", "onnx", "--output-dir", "mine"
    assert (
        run_script("export_decode.py", *flags).returncode == 2 and Path("mine/notes.txt").exists()
    )


ASKED = [{"role": "user", "content": "Hi"}]


@pytest.mark.parametrize(
    "content",
    [
        json.dumps({"messages": ASKED}),
        json.dumps(ASKED),
        json.dumps([ASKED], indent=1),
        json.dumps(ASKED) + "\r\n" + json.dumps(ASKED),
        json.dumps({"Conversations": [{"from": "human", "value": "Hi"}]}),
        json.dumps({"turns": ["Hi", "And then?"]}),
        json.dumps({"messages": [{"role": "User", "content": [{"type": "text", "text": "Hi"}]}]}),
    ],
)
def test_chats_are_read_as_people_store_them(content):
    (path := Path("c.jsonl")).write_text(content)
    assert read_texts(path, chats=True)[0].messages == ASKED
    with pytest.raises(StepError, match="only decode-check"):
        read_texts(path)
