"""Turning requests into queued runs: single launches, sweeps, the demo, registered servers and the allowlist."""
