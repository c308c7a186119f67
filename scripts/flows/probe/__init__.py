"""Run any ONNX graph on a provider, and prove where it ran."""
