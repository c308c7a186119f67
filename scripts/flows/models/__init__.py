"""A loaded model and its task: how it is fed, and what its outputs mean."""

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
