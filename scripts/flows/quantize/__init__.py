"""Choose an 8-bit recipe for any ONNX graph on some cases, and judge it on others."""
