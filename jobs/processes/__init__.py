"""Child processes: the one helper that starts them, their environment, and the GPUs that they get."""
