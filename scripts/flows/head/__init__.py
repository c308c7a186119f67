"""Capture a language model's activations, and export its output head in A16W8."""
