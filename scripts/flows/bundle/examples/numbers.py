"""A regression's values, or a reranker's score."""

from flows.bundle.examples.run_graph import outputs

answer = outputs["logits"][0].tolist()
