"""`install`: installs a simulator on a worker."""
