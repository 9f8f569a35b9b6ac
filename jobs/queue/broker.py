"""Which broker to use: CELERY_BROKER_URL, else the one that `rollyard up` started, else a SQLite file."""

import hashlib
import os
from functools import cache
from pathlib import Path

from django.conf import settings

from jobs.errors import Refused
from jobs.storage.mounts import network_file_system

SQLITE_SCHEME = "sqla+sqlite"
_LOCAL = (Path("/var/tmp"), Path("/tmp"), Path("/dev/shm"))


def private_url_file() -> Path:
    return settings.ROLLYARD_HOME / "broker.url"


def broker_url() -> str:
    if url := os.environ.get("CELERY_BROKER_URL"):
        return url
    try:
        return private_url_file().read_text().strip()
    except FileNotFoundError:
        return f"{SQLITE_SCHEME}:///{sqlite_folder() / 'broker.sqlite3'}"


@cache
def sqlite_folder() -> Path:
    """The home, if that is on a local disk. Workers also find their runs without a message, so any disk will do."""
    if not network_file_system(home := settings.ROLLYARD_HOME):
        return home
    # Not TMPDIR, which a cluster sets anew for each job, and often on the network.
    parent = next((each for each in _LOCAL if each.is_dir() and not network_file_system(each)), None)
    if parent is None:
        raise Refused("This host has no local disk for a SQLite broker. Install Redis, or set CELERY_BROKER_URL.")
    folder = parent / f"rollyard-broker-{os.getuid()}-{hashlib.sha256(bytes(home)).hexdigest()[:12]}"
    folder.mkdir(mode=0o700, exist_ok=True)
    if folder.lstat().st_uid != os.getuid():
        raise Refused(f"{folder} belongs to another user. Have it removed, or set CELERY_BROKER_URL.")
    return folder
