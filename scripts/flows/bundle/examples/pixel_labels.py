"""A class for each pixel."""

import numpy as np
from PIL import Image

from flows.bundle.examples.run_graph import outputs
from flows.bundle.examples.sample_image import picture

maps = map(Image.fromarray, outputs["logits"][0])
scores = [np.asarray(one.resize(picture.size, Image.Resampling.BILINEAR)) for one in maps]
answer = np.argmax(scores, axis=0)  # for each pixel, the number of its label in labels.json
