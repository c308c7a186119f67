"""A label for each token."""

from flows.bundle.examples.labels import labels
from flows.bundle.examples.run_graph import outputs
from flows.bundle.examples.sample_text import feed

real = feed["attention_mask"][0] == 1
answer = [labels[n] for n in outputs["logits"][0][real].argmax(-1)]  # one for each token
