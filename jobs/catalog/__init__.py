"""Benchmarks, datasets, output names, tags, simulator installations, and deleting records."""
