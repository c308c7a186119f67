"""Turn a picture into inputs, with Pillow alone."""

import numpy as np
from PIL import Image

from flows.bundle.examples.size_fixed import size_for

FIRST_SIZE = None
FILTER = "BILINEAR"
CROP = None
SCALE = 1 / 255
MEAN = [0.5]
STD = [0.5]


def read_picture(picture):
    picture = picture.convert("RGB")
    if FIRST_SIZE:
        picture = picture.resize(FIRST_SIZE)
    picture = picture.resize(size_for(picture), Image.Resampling[FILTER])
    if CROP:
        left, top = (picture.width - CROP[0]) // 2, (picture.height - CROP[1]) // 2
        picture = picture.crop((left, top, left + CROP[0], top + CROP[1]))
    pixels = (np.asarray(picture) * SCALE - MEAN) / STD
    pixels = pixels.transpose(2, 0, 1)[None].astype(np.float32)
    return {"pixel_values": pixels, "pixel_mask": np.ones(pixels[:, 0].shape, np.int64)}
