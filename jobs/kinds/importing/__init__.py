"""`import`: reads a dataset from an external format."""
