"""int8 under a budget: a text classifier on labelled sentences, ResNet-50, and a trained U-Net."""

import csv
import itertools
import json

import numpy as np
import onnxruntime
import transformers
from matplotlib.cbook import get_sample_data
from measure import Result, cost
from PIL import Image
from sklearn.datasets import load_sample_images

from flows.figures.table import as_text
from flows.figures.variants import Variant
from support.steps import REPO, make_command, read_report

CLASSIFIER = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
_PARTS = "The acting|The plot|The score|The ending|The script|The pacing|The cast|The camera work"
_OPINIONS = {
    "positive": "is a delight|is better than I feared|never lets you down|has a rough charm"
    "|grows on you|is not bad at all|rewards a patient viewer|is hard to fault",
    "negative": "is a mess|is worse than I hoped|never comes alive|wears thin"
    "|tries too hard|is not much good|tests a patient viewer|is hard to love",
}
_FRAMES = (
    "{}.|{}, for the most part.|{}, whatever the critics say.|{}, and that is that.|{}, I think."
)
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
    return model.eval(), [batch(1, 64)[0] for _ in range(450)]
"""


def labelled_sentences():
    """Each is made for its label."""
    for label, opinions in _OPINIONS.items():
        parts = (text.split("|") for text in (_FRAMES, _PARTS, opinions))
        for frame, part, opinion in itertools.product(*parts):
            yield frame.format(f"{part} {opinion}"), label


def qualified(folder, name, *words):
    words = f"NAME={name}", "VARIANT=int8", "THREADS=1", *words
    spent = cost(make_command("qualify", *words), folder)
    found = read_report(folder / "results" / name / "qualify.json")["variants"]
    print(name, *as_text(list(map(Variant.read, found))), "", sep="\n")
    return *found, spent


def speed_up(name, floats, int8, target):
    times = int8["latency_ms"], floats["latency_ms"]
    return Result(f"{name} in int8, speed-up on fp32", *times, "ms", ">=", target)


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
                right.append((by_ids[tuple(row[real > 0])] == "positive") == scores.argmax())
    return 100 * np.mean(right)


def classifier(folder):
    labels = dict(labelled_sentences())
    with (folder / "reviews.csv").open("w", newline="") as stream:
        csv.writer(stream).writerows([("text", "label"), *labels.items()])
    words = f"MODEL={CLASSIFIER}", "INPUTS=reviews.csv", "MAX_DROP=1"
    floats, int8, _ = qualified(folder, "reviews", *words)
    assert np.isclose(
        int8["score"], own_accuracy(folder / "results/reviews", int8["graph"], labels)
    )
    yield speed_up("DistilBERT", floats, int8, 2.5)
    memory = (entry["peak_memory_bytes"] / 1e6 for entry in (int8, floats))
    yield Result("DistilBERT in int8, memory / fp32", *memory, "MB", "<", 1)


def growth(folder):
    peaks, texts = [], [text for text, _ in labelled_sentences()]
    for count in (1_000, 10_000):
        pairs = itertools.islice(itertools.combinations(texts[::4], 2), count)
        (folder / f"{count}.json").write_text(json.dumps(list(map(" ".join, pairs))))
        words = "qualify", f"NAME=of_{count}", f"INPUTS={count}.json", "VARIANT=fp32"
        peaks.append(cost(make_command(*words), folder).peak_mb)
    yield Result("`make qualify`, memory at 10,000 texts / 1,000", *peaks[::-1], "MB", "<=", 1.1)


def save_photographs(folder, count=60):
    """Large crops of the three that come with scikit-learn and matplotlib."""
    photographs = [*load_sample_images().filenames, get_sample_data("grace_hopper.jpg", False)]
    random = np.random.default_rng(0)
    folder.mkdir()
    for number, path in zip(range(count), itertools.cycle(photographs)):
        picture = Image.open(path)
        margins = random.uniform(0, 0.15, (2, 2)) * picture.size
        picture.crop((*margins[0], *(picture.size - margins[1]))).save(folder / f"{number}.png")


def convolutions(folder):
    (folder / "unet.py").write_text(UNET)
    floats, int8, _ = qualified(folder, "unet", "MODEL=unet.py:build", "MAX_DROP=1")
    yield speed_up("A U-Net", floats, int8, 1.5)
    save_photographs(folder / "pictures")
    words = "MODEL=microsoft/resnet-50", "INPUTS=pictures", "MAX_DROP=25"
    floats, int8, _ = qualified(folder, "resnet", *words)
    yield speed_up("ResNet-50", floats, int8, 1.5)


def run(folder):
    for part in (classifier, convolutions, growth):
        yield from part(folder)
