"""Record a model's outputs as the reference of a graph, ours or anybody's."""
