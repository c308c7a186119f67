"""All that knows a graph format or its runtime: one folder for each, behind one protocol."""
