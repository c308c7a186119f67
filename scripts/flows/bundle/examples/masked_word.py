"""The likeliest word for a mask."""

from flows.bundle.examples.decode_ids import decode
from flows.bundle.examples.run_graph import outputs
from flows.bundle.examples.sample_text import feed

MASK_ID = 103

place = list(feed["input_ids"][0]).index(MASK_ID)
answer = decode([int(outputs["logits"][0, place].argmax())])
