"""An image encoder as a fixed-shape ONNX graph: `pixels` in, `latent` out."""
