"""Comparing outputs with a reference: what they mean, what rounding explains, and the gates."""
