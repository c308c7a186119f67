"""The package in its real engine, and what is made of a pass: bundles and the page."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from support.decoders import check, copied
from support.steps import REPO, failed_checks, read_report, run_make, run_script


def change_json(path, change):
    stored = json.loads(path.read_bytes())
    change(stored)
    path.write_text(json.dumps(stored))


def swap_two_tokens(folder):
    def change(stored):
        ids = stored["model"]["vocab"]
        ids["e"], ids["t"] = ids["t"], ids["e"]

    change_json(folder / "tokenizer.json", change)


def change_template(folder):
    template = folder / "chat_template.jinja"
    template.write_text(template.read_text().replace("<s>assistant", "<s>bot"))


def change_config(change):
    return lambda folder: change_json(
        folder / "genai_config.json", lambda stored: change(stored["model"])
    )


def cross_the_names(model):
    inputs = model["decoder"]["inputs"]
    inputs["past_key_names"], inputs["past_value_names"] = (
        inputs["past_value_names"],
        inputs["past_key_names"],
    )
    model["decoder"]["filename"] = "model.onnx"


@pytest.mark.parametrize(
    ("damage", "gate"),
    [
        (swap_two_tokens, "engine_gives_the_token_ids"),
        (change_template, "engine_gives_the_token_ids"),
        (
            lambda folder: (folder / "chat_template.jinja").write_text("{% if"),
            "engine_takes_the_prompts",
        ),
        (change_config(lambda model: model.update(eos_token_id=258)), "stop_tokens_missing"),
        (change_config(lambda model: model.update(eos_token_id=[257, 11])), "stop_tokens_too_many"),
        (change_config(lambda model: model.update(type="unheard-of")), "engine_runs_the_package"),
        (change_config(cross_the_names), "engine_gives_the_graphs_answer"),
    ],
)
def test_a_sound_graph_in_a_wrong_genai_folder_fails(exported, reference, damage, gate):
    damage((graph := copied(exported("onnx", "fp32"))).parent)
    code, report = check(graph, reference)
    assert (code, report["edgeproof"]["finding"], failed_checks("r.json")[0]) == (
        1,
        "package",
        gate,
    )


def test_a_package_for_a_gpu_runs_its_engine_on_the_cpu_and_says_so(exported, reference):
    def for_cuda(model):
        model["decoder"]["session_options"]["provider_options"] = [{"cuda": {}}]

    change_config(for_cuda)((graph := copied(exported("onnx", "fp32"))).parent)
    code, report = check(graph, reference)
    assert (code, report["not_checked"]) == (0, ["the engine on cuda, as it ran on the CPU"])
    change_template(graph.parent)
    assert check(graph, reference)[0] == 1


def test_prompts_that_do_not_fit_the_context_are_left_to_no_engine(exported, chat_model):
    code, report = check(exported("onnx", "fp32"), chat_model, "--context", 32)
    assert code == 0 and "as none fits the context" in report["not_checked"][0]


def test_an_engine_that_cannot_read_the_models_own_tokenizer_is_no_pass(
    public_data, known_reference
):
    graph = copied(public_data("cases/decode/onnx_fp32/model.onnx"))
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(public_data("data/litert/tiny_row/model") / name, graph.parent)
    code, report = check(graph, known_reference)
    assert (code, report["edgeproof"]["finding"]) == (1, "package")


@pytest.mark.long
@pytest.mark.slow
@pytest.mark.parametrize(
    ("old", "new", "gate"),
    [
        (
            "max_num_tokens",
            'start_token { token_str: "<s>" }\nmax_num_tokens',
            "engine_gives_the_token_ids",
        ),
        ("set messages = plain.messages", "set unused = 1", "engine_takes_the_prompts"),
    ],
    ids=["a second start token", "a template that takes no list"],
)
def test_each_fault_of_the_exporters_own_package_fails(exported, reference, old, new, gate):
    from litert_lm_builder import litertlm_builder

    listing = litertlm_builder.unpack(str(exported("litert", "fp32")), "parts")
    metadata = Path("parts/LlmMetadataProto.pbtext")
    assert old in metadata.read_text()
    metadata.write_text(metadata.read_text().replace(old, new))
    code, report = check(litertlm_builder.pack(listing, "model.litertlm"), reference)
    assert (code, report["edgeproof"]["finding"], failed_checks("r.json")) == (1, "package", [gate])


@pytest.mark.long
@pytest.mark.slow
@pytest.mark.parametrize("shims", ["hide_kernels()", "import_without_tensorflow()"])
def test_each_shim_of_the_exporter_is_still_needed(shims):
    """If this fails, the exporter imports with this shim alone: delete the other one."""
    code = (
        f"from flows.toolchains.litert.shims import *; {shims}; importlib.import_module(EXPORTER)"
    )
    paths = f"import sys; sys.path[:0] = {[str(REPO / 'lib'), str(REPO / 'scripts')]}"
    result = subprocess.run(
        [sys.executable, "-c", f"{paths}; {code}"], capture_output=True, text=True
    )
    cause = "tensorflow" if shims == "hide_kernels()" else "kernel"
    assert result.returncode and cause in result.stderr


@pytest.mark.parametrize("runtime", ["onnx", pytest.param("litert", marks=pytest.mark.slow)])
def test_a_pass_is_bundled_with_its_package_and_replayed(exported, chat_model, runtime):
    graph = copied(exported(runtime, "int4"))
    assert (
        run_make("bundle", f"GRAPH={graph}", f"MODEL={chat_model}", "PRECISION=int4").returncode
        == 0
    )
    manifest = read_report(listing := Path("results/model/bundle/manifest.json"))
    assert {path.name for path in graph.parent.glob("[!.]*")} < set(manifest["files"])
    assert manifest["metadata"]["claims"]["context"] == 192
    shutil.rmtree(graph.parent)
    assert run_make("verify", f"BUNDLE={listing.parent}", "ARGS=--run").returncode == 0

    change_json(listing, lambda stored: stored["metadata"]["claims"].update(context=4096))
    assert run_script("verify_bundle.py", listing.parent).returncode == 1


def test_a_package_that_lost_a_file_since_its_check_is_not_bundled(exported, reference):
    assert check(graph := copied(exported("onnx", "fp32")), reference)[0] == 0
    (graph.parent / "tokenizer.json").unlink()
    flags = "--graph", graph, "--validation-report", "r.json", "--provider", "cpu"
    assert run_script("bundle_head.py", *flags, "--output-dir", "b").returncode == 1


def test_the_page_shows_answers_and_divergence_and_chats_stay_text(exported, chat_model):
    chats = [{"messages": [{"role": "user", "content": "<script>x</script>"}]}, {"text": "plain"}]
    Path("c.jsonl").write_text("\n".join(map(json.dumps, chats)))
    words = f"GRAPH={exported('onnx', 'int4')}", f"MODEL={chat_model}", "RECORDS=c.jsonl"
    result = run_make("decode-check", *words)
    assert result.returncode == 0 and "tokens a second" in result.stderr
    report = read_report("results/model/decode_onnx_int4.json")
    assert [case["id"] for case in report["cases"][:2]] == ["record r0001", "record r0002"]
    assert run_make("report").returncode == 0
    page = next(Path("results").glob("*.html")).read_text("utf-8")
    assert all(
        part in page for part in ("KL divergence by position", "The engine says", "&lt;script")
    )
    assert "<script" not in page
