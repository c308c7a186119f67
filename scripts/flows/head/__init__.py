"""A language model's output head: captured, quantized, judged and bundled."""
