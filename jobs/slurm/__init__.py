"""Runs workers as Slurm jobs, for as long as work waits for them."""
