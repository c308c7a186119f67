"""Any transformers model: export, check and quantize it, and bundle each variant that passes."""
