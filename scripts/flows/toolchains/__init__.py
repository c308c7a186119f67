"""The tools that make graphs: one folder for each runtime, behind one protocol."""
