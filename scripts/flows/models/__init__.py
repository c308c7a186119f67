"""What flows share about models: finding, loading and exporting them, and their texts."""

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
