"""The worker, its supervisor for each slot, and the subprocess that does a run's work."""
