"""`collect`: records demonstrations as a dataset."""
