"""A text classifier as ONNX variants: its folder, its reference, its export and its check."""
