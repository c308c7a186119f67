"""The labels that CTC's frames spell."""

from itertools import groupby

from flows.bundle.examples.run_graph import outputs

BLANK = 0

answer = [int(n) for n, _ in groupby(outputs["logits"][0].argmax(-1)) if n != BLANK]
