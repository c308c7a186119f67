"""Which rule makes detections of a model's outputs. The model's own post-processing says."""

import numpy as np

from edgeproof.compare.queries import Queries
from edgeproof.errors import StepError, require
from flows.models.parts import Feed
from flows.models.pretrained import Pretrained

_COMPARED = 3  # of the best detections


def meanings(model: Pretrained, feed: Feed) -> dict[str, str]:
    with require("torch", "torch").no_grad():
        result = model.model(**feed)
    theirs = model.processor.post_process_object_detection(result, threshold=0.0)[0]
    rows = np.column_stack([theirs[key].numpy() for key in ("labels", "scores", "boxes")])
    for axis in (-1, None):
        ours = Queries(result.logits[0].numpy(), result.pred_boxes[0].numpy(), axis).detections()
        is_best = len(ours) and abs(ours[0, 1] - rows[:, 1].max()) < 1e-5
        if is_best and all(np.abs(rows - row).max(1).min() < 1e-5 for row in ours[:_COMPARED]):
            return {**model.meanings, "logits": f"{model.meanings['logits']},axis={axis}"}
    raise StepError(
        f"{model.name} makes its detections in a way that is not known. Give it from a function "
        "of yours, as MODEL=<file>.py:<function>, and its outputs are judged as plain values."
    )
