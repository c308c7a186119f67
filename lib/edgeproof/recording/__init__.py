"""Run a PyTorch module for a reference: its outputs, its weights and a trace of its modules."""
