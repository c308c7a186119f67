"""Where a model comes from: hub checkpoints, folders and adapters, and their folders of results."""
