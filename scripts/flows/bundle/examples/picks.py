"""How like a picture each of some texts is."""

import numpy as np

from flows.bundle.examples.read_text import read_text
from flows.bundle.examples.sample_image import feed
from flows.toolchains.onnx.examples.load import load

IMAGE_GRAPH = "image.onnx"
TEXT_GRAPH = "text.onnx"

texts = ["a photo of a cat", "a colourful drawing", "a page of text"]
see, read = load(IMAGE_GRAPH), load(TEXT_GRAPH)
vectors = np.array([read(read_text(text))["text_embeds"][0] for text in texts])
cosines = vectors @ see(feed)["image_embeds"][0]
answer = dict(zip(texts, cosines.tolist(), strict=True))
