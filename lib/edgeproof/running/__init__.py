"""Running a graph: here or on workers, with its controls and its nudged copies."""
