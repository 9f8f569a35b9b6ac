"""Runs a command as if some folders were mounted from a network: `python FILE TYPE=FOLDER -- ARGUMENTS`."""

import sys
from types import SimpleNamespace

import psutil


def with_mounts(mounts):
    """A stand-in for `psutil.disk_partitions`, which lists these (type, folder) after the real ones."""
    real = psutil.disk_partitions(all=True)
    added = [SimpleNamespace(fstype=kind, mountpoint=str(folder)) for kind, folder in mounts]
    return lambda all: [*real, *added]


if __name__ == "__main__":
    from webapp.cli import main

    psutil.disk_partitions = with_mounts([sys.argv[1].split("=")])
    del sys.argv[1:3]
    main()
