"""Generation with the weights that an engine trains."""
