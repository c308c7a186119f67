"""`onnx-check` and `encoder-check`: the general steps, with fixed settings and file names."""
