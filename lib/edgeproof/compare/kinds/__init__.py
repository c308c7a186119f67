"""The kinds of output. Each has one file, with its gates, its score and its words."""
