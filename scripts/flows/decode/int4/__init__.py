"""A language model's weights in 4 bits: tuned in PyTorch, then written into a graph."""
