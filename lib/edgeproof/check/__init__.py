"""One graph's check: its outputs, its proof and its placement, and what they come to."""
