"""Moving evaluations from a home of their own to a dashboard, and checkpoints and benchmarks the other way."""
