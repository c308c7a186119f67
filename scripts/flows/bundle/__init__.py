"""Pack a graph that passed with its evidence, and verify such a bundle."""
