"""The text that CTC's frames spell."""

from itertools import groupby

from flows.bundle.examples.labels import labels
from flows.bundle.examples.run_graph import outputs

BLANK = 0

spelled = [n for n, _ in groupby(outputs["logits"][0].argmax(-1)) if n != BLANK]
answer = "".join(labels[n] for n in spelled).strip()
