"""int8 under a budget: DistilBERT on SST-2, ResNet-50 on ImageNet's pictures, and a trained U-Net.

`SST2` names the file of SST-2's development set, with a sentence, a tab and its label on each line.
`IMAGENET` names a folder with one picture for each class.
"""

import csv
import itertools
import json
import shutil

import numpy as np
import onnxruntime
import transformers
from measure import Result, cost, public_file, qualified, speed_up

from flows.models.feeds import SENTENCES
from support.steps import REPO, make_command

CLASSIFIER = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
UNET = f"""
import sys

import numpy as np
import torch
from torch import nn

sys.path.append({str(REPO / "tests")!r})
from support.vision import scene


def block(taken, given):
    return nn.Sequential(
        nn.Conv2d(taken, given, 3, padding=1), nn.BatchNorm2d(given), nn.ReLU(),
        nn.Conv2d(given, given, 3, padding=1), nn.BatchNorm2d(given), nn.ReLU(),
    )


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.down, self.middle, self.up = block(3, 32), block(32, 64), block(96, 32)
        self.head = nn.Conv2d(32, 4, 1)

    def forward(self, pixels):
        near = self.down(pixels)
        far = self.middle(nn.functional.max_pool2d(near, 2))
        far = nn.functional.interpolate(far, scale_factor=2)
        return {{"logits": self.head(self.up(torch.cat([near, far], 1)))}}


def build():
    random, model = np.random.default_rng(0), UNet()

    def batch(count, side):
        pixels, _, _, masks = zip(*(scene(random, side, side) for _ in range(count)))
        pixels, masks = torch.tensor(np.stack(pixels)), torch.tensor(np.stack(masks))
        return pixels.movedim(3, 1).contiguous() / 255, masks

    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    for pixels, masks in (batch(8, 16) for _ in range(100)):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(pixels)["logits"], masks).backward()
        optimizer.step()
    return model.eval(), *zip(*(batch(1, 64) for _ in range(450)))
"""


def own_accuracy(results, graph, labels):
    """Of the held-out cases, with none of the product's code."""
    tokenizer, right = transformers.AutoTokenizer.from_pretrained(CLASSIFIER), []
    by_ids = {tuple(tokenizer(text).input_ids): label for text, label in labels.items()}
    session = onnxruntime.InferenceSession(results / graph)
    with np.load(results / "qualify_onnx/reference.npz") as arrays:
        for name in (name for name in arrays if name.endswith("_input_ids")):
            ids, mask = arrays[name], arrays[name.replace("input_ids", "attention_mask")]
            (logits,) = session.run(None, {"input_ids": ids, "attention_mask": mask})
            for row, real, scores in zip(ids, mask, logits, strict=True):
                right.append(int(by_ids[tuple(row[real > 0])]) == scores.argmax())
    return 100 * np.mean(right)


def classifier(folder):
    if not (sentences := public_file("SST2")):
        return
    labels = dict(line.split("\t") for line in sentences.read_text("utf-8").splitlines())
    with (folder / "reviews.csv").open("w", newline="") as stream:
        csv.writer(stream).writerows([("text", "label"), *labels.items()])
    words = f"MODEL={CLASSIFIER}", "INPUTS=reviews.csv", "MAX_DROP=1"
    floats, int8 = qualified(folder, "reviews", "THREADS=1", *words)
    assert np.isclose(
        int8["score"], own_accuracy(folder / "results/reviews", int8["graph"], labels)
    )
    yield speed_up("DistilBERT", floats, int8, 2.5)
    memory = (entry["peak_memory_bytes"] / 1e6 for entry in (int8, floats))
    yield Result("DistilBERT in int8, memory / fp32", *memory, "MB", "<", 1)


def growth(folder):
    peaks, texts = [], SENTENCES.read_text("utf-8").splitlines()
    for count in (1_000, 10_000):
        pairs = itertools.islice(itertools.combinations(texts[:160], 2), count)
        (folder / f"{count}.json").write_text(json.dumps(list(map(" ".join, pairs))))
        words = "qualify", f"NAME=of_{count}", f"INPUTS={count}.json", "VARIANT=fp32"
        peaks.append(cost(make_command(*words), folder).peak_mb)
    yield Result("`make qualify`, memory at 10,000 texts / 1,000", *peaks[::-1], "MB", "<=", 1.1)


def unet(folder):
    (folder / "unet.py").write_text(UNET)
    floats, int8 = qualified(folder, "unet", "MODEL=unet.py:build", "MAX_DROP=1", "THREADS=1")
    yield speed_up("A U-Net", floats, int8, 1.5)


def resnet(folder):
    """Every other picture, each in a folder that is named for its class's number."""
    if not (pictures := public_file("IMAGENET")):
        return
    for label, picture in list(enumerate(sorted(pictures.glob("*.JPEG"))))[::2]:
        (own := folder / "pictures" / str(label)).mkdir(parents=True)
        shutil.copy(picture, own)
    words = "MODEL=microsoft/resnet-50", "INPUTS=pictures", "MAX_DROP=2", "THREADS=1"
    yield speed_up("ResNet-50", *qualified(folder, "resnet", *words), 1.5)


def run(folder):
    for part in (classifier, unet, resnet, growth):
        yield from part(folder)
