"""Prefill graphs: a language model's decoder at one fixed length, on LiteRT."""
