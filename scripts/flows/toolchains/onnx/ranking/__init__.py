"""Rank an ONNX graph's nodes by their error against a baseline, and repair them from it."""
