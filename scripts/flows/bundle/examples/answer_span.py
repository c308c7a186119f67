"""The words of a text that answer a question."""

from flows.bundle.examples.decode_ids import decode
from flows.bundle.examples.run_graph import outputs
from flows.bundle.examples.sample_text import feed

start = outputs["start_logits"][0].argmax()
end = start + outputs["end_logits"][0][start:].argmax()
answer = decode(feed["input_ids"][0][start : end + 1].tolist())
