"""A score of its own for each class."""

import numpy as np

from flows.bundle.examples.run_graph import outputs

scores = 1 / (1 + np.exp(-outputs["logits"][0]))
