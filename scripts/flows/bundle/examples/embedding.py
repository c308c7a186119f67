"""A text's embedding."""

from flows.bundle.examples.run_graph import outputs

answer = outputs["sentence_embedding"][0].tolist()  # the pooling is inside the graph
