"""Each detection, with its corners in pixels."""

import numpy as np

from flows.bundle.examples.labels import labels
from flows.bundle.examples.run_graph import outputs
from flows.bundle.examples.sample_image import picture
from flows.bundle.examples.softmax import scores

THRESHOLD = 0.5
LAST_IS_NO_OBJECT = True

centres, sides = np.split(outputs["pred_boxes"][0], 2, axis=1)
corners = np.hstack([centres - sides / 2, centres + sides / 2]) * (picture.size * 2)
of_objects = scores[:, :-1] if LAST_IS_NO_OBJECT else scores
answer = [
    {"label": labels[kind], "score": float(scores[query, kind]), "box": corners[query].tolist()}
    for query, kind in np.argwhere(of_objects > THRESHOLD)
]
