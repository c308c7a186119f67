"""LiteRT files, and LiteRT."""
