"""Export and quantize LiteRT graphs."""
