"""ZoeDepth's processor adds a mirrored border, which is no part of the picture."""

import numpy as np
from PIL import Image

from flows.bundle.examples.run_graph import outputs
from flows.bundle.examples.sample_image import picture

across, down = (int(np.sqrt(side / 2) * 3) for side in picture.size)
with_border = picture.width + 2 * across, picture.height + 2 * down
depth = Image.fromarray(outputs["predicted_depth"][0]).resize(with_border, Image.Resampling.BICUBIC)
answer = np.asarray(depth)[down : down + picture.height, across : across + picture.width]
