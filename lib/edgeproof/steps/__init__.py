"""The frame around every step: its lock, its cache, its verdict and its report."""
