"""Each kind of source is run by its own library, and is known by more than its last word."""

import json
import os
from pathlib import Path

import numpy as np
import pytest
from onnx import helper

from edgeproof.compare.cases import is_unlabelled
from edgeproof.errors import StepError
from edgeproof.steps.step import Step
from flows.inputs import media
from flows.models import tasks
from flows.models.opening import open_model, parts_of
from flows.models.parts import Wanted
from flows.sources import checkpoints, hub
from support.steps import read_report, run_make, run_script
from support.tiny_models import save, save_embedder

UNET = """
import torch
from torch import nn

class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.down = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU())
        self.middle = nn.Sequential(nn.MaxPool2d(2), nn.Conv2d(8, 16, 3, padding=1), nn.ReLU())
        self.up, self.head = nn.ConvTranspose2d(16, 8, 2, 2), nn.Conv2d(16, 2, 1)

    def forward(self, picture):
        near = self.down(picture)
        return self.head(torch.cat([near, self.up(self.middle(near))], 1))

def build():
    return UNet(), [torch.randn(1, 3, 32, 32) for _ in range(9)]
"""


def recorded(model):
    """The first held-out case, and what our reference of it would hold."""
    import torch

    (part,) = parts_of(open_model(Step("test", None), model), Wanted())
    case = max(part.feeds.held_out.values(), key=lambda case: len(case.names))
    with torch.no_grad():
        return case, part.module(**case.feed)


@pytest.mark.slow
def test_an_embedder_has_its_librarys_prompt_and_modules():
    from sentence_transformers import SentenceTransformer

    save_embedder("max_tokens")
    settings = {"prompts": {"query": "a film "}, "default_prompt_name": "query"}
    Path("tiny/config_sentence_transformers.json").write_text(json.dumps(settings))
    case, outputs = recorded("tiny")
    right = SentenceTransformer("tiny").encode([text.text for text in case.texts])
    assert np.allclose(outputs["sentence_embedding"], right, atol=1e-5)


@pytest.mark.sweep("litert")
@pytest.mark.slow
@pytest.mark.parametrize("runtime", ["onnx", "litert"])
def test_every_pooling_is_bundled_also_where_it_leaves_the_prompt_out(runtime):
    save_embedder()
    settings = {"prompts": {"query": "a film "}, "default_prompt_name": "query"}
    Path("tiny/config_sentence_transformers.json").write_text(json.dumps(settings))
    modes = ["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
    pooling = {"embedding_dimension": 64, "pooling_mode": modes, "include_prompt": False}
    Path("tiny/1_Pooling/config.json").write_text(json.dumps(pooling))
    assert run_make("qualify", "MODEL=tiny", "VARIANT=fp32", f"RUNTIME={runtime}").returncode == 0
    assert read_report("results/tiny/qualify.json")["variants"][0]["bundle"]


@pytest.mark.slow
def test_an_adapter_is_merged_into_its_base():
    import peft
    import transformers

    save("BertForSequenceClassification")
    base = transformers.AutoModelForSequenceClassification.from_pretrained(Path("tiny").resolve())
    tuned = peft.get_peft_model(base, peft.LoraConfig(init_lora_weights=False)).eval()
    tuned.save_pretrained("adapter")
    case, outputs = recorded("adapter")
    assert np.allclose(outputs["logits"], tuned(**case.feed).logits.detach(), atol=1e-5)
    assert not np.allclose(outputs["logits"], recorded("tiny")[1]["logits"], atol=1e-3)


@pytest.mark.slow
def test_a_model_with_code_of_its_own_is_refused_by_name():
    save("BertModel", auto_map={"AutoModel": "mine.Model"})
    with pytest.raises(StepError, match=r"mine\.Model"):
        recorded("tiny")


@pytest.mark.parametrize(
    ("name", "config", "task"),
    [
        ("m", {"problem_type": "regression"}, "regression"),
        ("m", {"problem_type": "multi_label_classification"}, "multi-label classification"),
        ("m", {"id2label": {0: "score"}}, "sequence classification"),
        ("cross-encoder/m", {"id2label": {0: "score"}}, "reranking"),
    ],
)
def test_a_classifiers_task_follows_its_config(name, config, task):
    config = {"architectures": ["BertForSequenceClassification"], **config}
    Path("config.json").write_text(json.dumps(config))
    assert tasks.task_of(checkpoints.Source(name, name, Path(), None)).name == task


def test_with_no_network_a_pooling_that_may_exist_is_not_taken_to_be_absent():
    cached = Path("hub/models--someone--embedder")
    (cached / "snapshots" / ("a" * 40)).mkdir(parents=True)
    (cached / "snapshots" / ("a" * 40) / "config.json").write_text(
        '{"architectures": ["BertModel"]}'
    )
    (cached / "snapshots" / ("a" * 40) / "model.safetensors").write_bytes(b"\2\0\0\0\0\0\0\0{}")
    (cached / "refs").mkdir()
    (cached / "refs/main").write_text("a" * 40)
    offline = {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": os.path.abspath("hub")}
    refused = run_script("export_model.py", "--model=someone/embedder", env=offline)
    assert refused.returncode == 2 and "unknown whether it has a modules.json" in refused.stderr
    assert hub._is_wanted("1_Pooling/config.json", weights=False)


def test_a_picture_of_16_bits_keeps_its_shades_and_an_unread_file_is_named():
    from PIL import Image

    for name in ("a.png", "b.tif"):
        Image.fromarray(np.linspace(0, 65535, 64).astype(np.uint16).reshape(8, 8)).save(name)
    Path("labels.csv").touch()
    folder = media.MediaFolder(Path(), "image", 0)
    assert all(len(np.unique(folder.read(path))) == 64 for path in folder.files)
    assert "labels.csv" in folder.notes[0]


@pytest.mark.slow
@pytest.mark.parametrize("runtime", ["onnx", "litert"])
def test_a_users_own_module_is_qualified_and_its_int8_graph_proven(runtime):
    Path("unet.py").write_text(UNET)
    words = "MODEL=unet.py:build", f"RUNTIME={runtime}", "VARIANT=int8", "THREADS=1"
    assert run_make("qualify", *words).returncode == 0
    fp32, int8 = read_report("results/unet/qualify.json")["variants"]
    assert fp32["bundle"] and int8["finding"] not in ("bug", "close")


@pytest.mark.slow
def test_new_weights_put_the_older_bundle_aside():
    Path("unet.py").write_text(UNET)
    words = "qualify", "MODEL=unet.py:build", "VARIANT=fp32", "THREADS=1"
    assert run_make(*words).returncode == 0
    Path("unet.py").write_text(UNET.replace("def build():", "def build():\n    torch.rand(1)"))
    assert run_make(*words).returncode == 0
    manifests = {path.parts[2]: path for path in Path("results").rglob("manifest.json")}
    assert sorted(manifests) == ["earlier", "qualify_onnx"]
    held = [
        read_report(path)["metadata"]["source"]["weights_sha256"] for path in manifests.values()
    ]
    assert held[0] != held[1]


@pytest.mark.slow
def test_a_graph_that_ends_before_the_pooling_is_checked_against_its_model_alone():
    import onnx
    import torch
    from transformers import BertModel

    save_embedder()

    class Tokens(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.bert = BertModel.from_pretrained("tiny", attn_implementation="eager")

        def forward(self, mask, ids):
            return self.bert(ids, mask).last_hidden_state

    example = torch.ones(2, 12, dtype=torch.long), torch.ones(2, 12, dtype=torch.long)
    torch.onnx.export(
        Tokens().eval(), example, "g.onnx", input_names=["a", "b"], external_data=False
    )
    renames = "--rename a=attention_mask --rename b=input_ids"
    assert renames in run_make("check", "GRAPH=g.onnx", "MODEL=tiny").stderr
    assert run_make("check", "GRAPH=g.onnx", "MODEL=tiny", f"ARGS={renames}").returncode == 0
    report = read_report("results/g/check_fp32.json")
    assert "sentence_embedding" in report["meanings"]
    model = onnx.load("g.onnx")
    norm = next(node for node in model.graph.node if node.op_type == "LayerNormalization")
    del norm.attribute[:]
    norm.attribute.append(helper.make_attribute("epsilon", 1e-2))
    onnx.save(model, "g.onnx")
    flags = "--graph=g.onnx", "--model=tiny", *renames.split()
    assert run_script("check_graph.py", *flags).returncode == 1
    assert run_script("locate_fault.py", *flags).returncode == 0
    assert read_report("results/g/locate.json")["modules"] == ["embeddings.LayerNorm"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings, cause",
    [
        ({"target_modules": ["word_embeddings"]}, "tied to another"),
        ({"target_modules": ["query"], "layer_replication": [(0, 1), (0, 1)]}, "repeats layers"),
    ],
)
def test_an_adapter_that_a_merge_would_change_is_refused(settings, cause):
    import peft
    import torch
    import transformers

    save("BertForMaskedLM")
    base = transformers.BertForMaskedLM.from_pretrained(Path("tiny").resolve())
    adapted = peft.get_peft_model(base, peft.LoraConfig(r=2, **settings))
    for weight in (weight for weight in adapted.parameters() if weight.requires_grad):
        torch.nn.init.normal_(weight)
    adapted.save_pretrained("adapter")
    with pytest.raises(StepError, match=cause):
        checkpoints.resolve("adapter")


@pytest.mark.parametrize(
    "header", ["license: mit, cc0", "license: [mit, cc0]", "license:\n- mit\n- cc0"]
)
def test_a_licence_may_be_a_list(header):
    Path("tiny").mkdir()
    Path("tiny/README.md").write_text(f"---\n{header}\n---\n")
    assert checkpoints.find("tiny").licence()[0] == "mit, cc0"


@pytest.mark.sweep("onnx")
@pytest.mark.slow
@pytest.mark.parametrize("runtime", ["onnx", "litert"])
def test_an_embedder_that_pads_on_the_left_and_weighs_by_position_is_bundled(runtime):
    save_embedder("weightedmean_tokens")
    settings = read_report(path := Path("tiny/tokenizer_config.json"))
    path.write_text(json.dumps(settings | {"padding_side": "left"}))
    assert run_make("qualify", "MODEL=tiny", "VARIANT=fp32", f"RUNTIME={runtime}").returncode == 0


@pytest.mark.slow
def test_a_sound_that_is_cut_is_not_scored_on_its_transcript():
    import soundfile

    save("Wav2Vec2ForCTC")
    Path("in").mkdir()
    for seconds in (1, 2, 3):
        soundfile.write(f"in/{seconds}.wav", np.sin(np.arange(16000 * seconds)), 16000)
        Path(f"in/{seconds}.txt").write_text("words")
    model = open_model(Step("test", None), "tiny")
    (part,) = parts_of(model, Wanted(Path("in"), batch=1, sound=32000))
    cases = [*part.feeds.search.values(), *part.feeds.held_out.values()]
    assert [case.names for case in cases if is_unlabelled(case.labels[0])] == [["3.wav"]]
    assert "3.wav" in part.feeds.notes[0]
