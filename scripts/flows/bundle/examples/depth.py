"""A depth for each pixel."""

from flows.bundle.examples.run_graph import outputs

answer = outputs["predicted_depth"][0]  # at the size that the graph saw
