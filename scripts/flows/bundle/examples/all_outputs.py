"""For a model whose task is not known."""

from flows.bundle.examples.run_graph import outputs

answer = outputs
