"""The ways in which an ONNX graph is quantized."""
