"""Export, edit and quantize ONNX graphs."""
