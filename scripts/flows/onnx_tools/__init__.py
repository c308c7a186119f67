"""What flows share about ONNX graphs: editing them, and ranking their nodes by error."""
