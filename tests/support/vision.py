"""Pictures of one coloured square, their labels, and tiny models that are trained on them."""

import json
from pathlib import Path

import numpy as np

COLOURS = {"red": (220, 40, 40), "green": (40, 200, 60), "blue": (50, 60, 230)}
SIDE = 32


def scene(random, width=SIDE, height=SIDE):
    """The picture, the square's class, its box from 0 to 1, and a mask in which 0 is the ground."""
    kind, size = random.integers(3), random.uniform(0.35, 0.55)
    left, top = random.uniform(0, 1 - size, 2)
    across, down = ((np.arange(n) + 0.5) / n for n in (width, height))
    inside = np.outer(
        abs(down - top - size / 2) < size / 2, abs(across - left - size / 2) < size / 2
    )
    pixels = random.integers(100, 140, (height, width, 3))
    pixels[inside] = list(COLOURS.values())[kind]
    return pixels.astype(np.uint8), int(kind), (left, top, size, size), inside * (kind + 1)


def save_pictures(folder, count, labels=None):
    """`labels` is boxes, masks or folders."""
    from PIL import Image

    random, coco = np.random.default_rng(1), {"images": [], "annotations": []}
    coco["categories"] = [{"id": 10 + n, "name": name.title()} for n, name in enumerate(COLOURS)]
    for number in range(count):
        width, height = random.integers(40, 56, 2).tolist()
        pixels, kind, box, mask = scene(random, width, height)
        path = Path(
            folder, list(COLOURS)[kind] if labels == "folders" else "", f"secret{number}.png"
        )
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(path)
        if labels == "masks":
            Image.fromarray(mask.astype(np.uint8)).save(path.with_stem(f"{path.stem}_mask"))
        coco["images"].append(
            {"id": number, "file_name": path.name, "width": width, "height": height}
        )
        scaled = (np.array(box) * [width, height, width, height]).tolist()
        coco["annotations"].append({"image_id": number, "category_id": 10 + kind, "bbox": scaled})
    if labels == "boxes":
        Path(folder, "instances.json").write_text(json.dumps(coco))


def _train(model, processor, loss, steps, folder):
    import torch

    random = np.random.default_rng(0)
    pixels, *labels = (
        np.stack(part) for part in zip(*(scene(random) for _ in range(512)), strict=True)
    )
    pixels = processor(images=list(pixels), return_tensors="pt").pixel_values
    optimizer = torch.optim.Adam(model.parameters())
    slowing = torch.optim.lr_scheduler.OneCycleLR(optimizer, 5e-3, total_steps=steps)
    for _ in range(steps):
        batch = random.integers(len(pixels), size=16)
        optimizer.zero_grad()
        loss(model(pixels[batch]), *(torch.tensor(x[batch]) for x in labels)).backward()
        optimizer.step()
        slowing.step()
    model.eval().save_pretrained(folder)
    processor.save_pretrained(folder)


def save_detector(folder):
    """Its first query finds the square, and the others find nothing."""
    import torch
    import transformers as t

    def loss(result, kinds, boxes, _):
        wanted = torch.full(result.logits.shape[:2], 3)
        wanted[:, 0] = kinds
        centred = torch.cat([boxes[:, :2] + boxes[:, 2:] / 2, boxes[:, 2:]], 1)
        placed = (result.pred_boxes[:, 0] - centred).abs().mean()
        return torch.nn.functional.cross_entropy(result.logits.mT, wanted) + 20 * placed

    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2, "patch_size": 8}
    config = t.YolosConfig(
        **sizes,
        num_hidden_layers=1,
        image_size=[SIDE, SIDE],
        num_detection_tokens=4,
        initializer_range=0.1,
        id2label=dict(enumerate(COLOURS)),
    )
    model = t.YolosForObjectDetection(config)
    torch.nn.init.normal_(model.vit.embeddings.position_embeddings)
    _train(model, t.YolosImageProcessor(size={"height": SIDE, "width": SIDE}), loss, 700, folder)


def save_segmenter(folder):
    import torch
    import transformers as t

    def loss(result, _, __, masks):
        return torch.nn.functional.cross_entropy(result.logits, masks[:, 1::2, 1::2])

    torch.manual_seed(0)
    one_block = {"depths": [1], "hidden_sizes": [16], "patch_sizes": [3], "strides": [2]}
    config = t.SegformerConfig(
        **one_block,
        num_encoder_blocks=1,
        num_attention_heads=[1],
        sr_ratios=[4],
        mlp_ratios=[2],
        decoder_hidden_size=16,
        id2label=dict(enumerate(["ground", *COLOURS])),
    )
    processor = t.SegformerImageProcessor(size={"height": SIDE, "width": SIDE})
    _train(t.SegformerForSemanticSegmentation(config), processor, loss, 60, folder)
