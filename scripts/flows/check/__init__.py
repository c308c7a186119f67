"""Any graph, against a reference or against its model."""
