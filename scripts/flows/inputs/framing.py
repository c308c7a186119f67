"""Fit masks and boxes to the part of a picture that the model sees."""

from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Frame:
    """That part, in shares of the picture's sides. It reaches past 0 or 1 where it is padded."""

    left: float = 0.0
    top: float = 0.0
    right: float = 1.0
    bottom: float = 1.0

    @classmethod
    def of(cls, processor: Any, picture: Any) -> "Frame":
        """Found by running the processor with and without the steps that move the edges."""

        def size(**switches: bool) -> np.ndarray:
            pixels = processor(images=[picture], return_tensors="pt", **switches)["pixel_values"]
            return np.array(pixels.shape[:-3:-1], np.float64)

        crops, pads = (getattr(processor, name, False) for name in ("do_center_crop", "do_pad"))
        if crops:
            resized, cropped = size(do_center_crop=False), size()
            start = (resized - cropped) // 2
            return cls(*(start / resized), *((start + cropped) / resized))
        # A model that gets a mask of the padding places its boxes within the picture alone.
        if pads and "pixel_mask" not in processor.model_input_names:
            return cls(0, 0, *(size() / size(do_pad=False)))
        return cls()

    def mask(self, classes: np.ndarray) -> np.ndarray:
        """Any padding is ignored."""
        height, width = classes.shape
        rows = np.arange(round(self.top * height), round(self.bottom * height))
        columns = np.arange(round(self.left * width), round(self.right * width))
        seen = classes[np.ix_(rows.clip(0, height - 1), columns.clip(0, width - 1))]
        seen[(rows < 0) | (rows >= height)] = -1
        seen[:, (columns < 0) | (columns >= width)] = -1
        return seen

    def boxes(self, boxes: np.ndarray) -> np.ndarray:
        """Each is a class, a flag and four corners. One that lies outside is left out."""
        start, end = np.array([self.left, self.top] * 2), np.array([self.right, self.bottom] * 2)
        corners = ((boxes[:, 2:] - start) / (end - start)).clip(0, 1)
        is_seen = (corners[:, 2:] > corners[:, :2]).all(1)
        return np.asarray(np.hstack([boxes[:, :2], corners])[is_seen])
