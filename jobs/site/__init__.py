"""Preparing and checking an installation, and the local services of `rollyard up`."""
