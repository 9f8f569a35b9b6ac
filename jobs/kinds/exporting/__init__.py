"""`export`: writes a dataset in an external format."""
