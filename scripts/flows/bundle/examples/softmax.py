"""Scores for classes that rule each other out."""

import numpy as np

from flows.bundle.examples.run_graph import outputs

logits = outputs["logits"][0]
scores = np.exp(logits - logits.max(-1, keepdims=True))
scores /= scores.sum(-1, keepdims=True)
