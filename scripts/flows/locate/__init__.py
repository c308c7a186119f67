"""Name the node at fault in an ONNX graph, given a baseline that passes."""
