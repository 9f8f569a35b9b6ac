"""Logs a training that runs in this process, or one that a folder shows."""
