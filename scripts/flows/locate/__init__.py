"""Name the module, layer or node at which a graph goes wrong."""
