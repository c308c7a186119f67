"""Prove a quantized graph: pair its weights with the checkpoint's, and put the originals back."""
