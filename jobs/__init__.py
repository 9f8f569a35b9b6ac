"""Runs and all that they need: the records, the queue, workers, storage, and the kinds of run."""
