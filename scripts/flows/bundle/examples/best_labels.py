"""The five likeliest classes."""

import numpy as np

from flows.bundle.examples.labels import labels
from flows.bundle.examples.softmax import scores

answer = {labels[n]: float(scores[n]) for n in np.argsort(-scores)[:5]}
