"""Choose a recipe for any graph on some cases, and judge it on others."""
