"""Where a home's records may be. SQLite's locks and shared memory do not work on a network file system."""

import errno
import fcntl
import json
import os
import socket
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import IO, Any

from django.conf import settings
from django.db import connection

from jobs.errors import Refused
from jobs.models import Run
from jobs.storage.folder import flush
from jobs.storage.mounts import network_file_system

SIDE_FILES = ("-wal", "-shm", "-journal")


def sqlite_file() -> Path | None:
    return Path(os.path.realpath(connection.settings_dict["NAME"])) if connection.vendor == "sqlite" else None


def require_usable() -> None:
    """Call it before the database is opened. Until this process ends, nobody can move its records."""
    moved, file = _moved(), sqlite_file()
    old = Path(moved["from"]) if moved else None
    if old and (old.parent == settings.ROLLYARD_HOME or moved["host"] == socket.gethostname()):
        _retire(old)  # in case the move was killed just after it had switched
    if file is None:
        return
    if file == old:
        raise Refused(f"The records of {file} have been moved. Unset DATABASE_URL, and this home finds them.")
    if moved and not os.environ.get("DATABASE_URL") and not file.exists():
        raise Refused(
            f"This home's records were moved to {file} on {moved['host']}, and {socket.gethostname()} has no such "
            "file. Run Rollyard on that host, or mount that disk."
        )
    if (kind := network_file_system(file)) and _is_new(file):
        raise Refused(
            f"{file.parent} is on a network file system ({kind}), where SQLite can lose records. Set ROLLYARD_HOME "
            "to a folder on a local disk, or DATABASE_URL to a PostgreSQL database. ROLLYARD_STORAGE can keep the "
            "recordings and checkpoints on the network."
        )
    if not _lock(file, fcntl.LOCK_SH):
        raise Refused("`rollyard move_database` is moving this home's records. Wait until it has ended.")


def warning() -> str | None:
    if (file := sqlite_file()) is None or (kind := network_file_system(file)) is None:
        return None
    return (
        f"{file} is on a network file system ({kind}), where SQLite can lose records. Stop Rollyard, and run "
        "`rollyard move_database` with a file on a local disk, or with a postgres:// address."
    )


def require_alone(file: Path) -> None:
    """Until this process ends, no other command can use that database."""
    if not _lock(file, fcntl.LOCK_EX):
        raise Refused("Rollyard is running on these records. Stop its web process, workers and commands first.")


def switch(old: Path, url: str) -> None:
    """From the one rename on, the home's records are those at `url`."""
    moved = {"url": url, "host": socket.gethostname(), "from": str(old)}
    (draft := settings.DATABASE_FILE.with_suffix(".partial")).touch(mode=0o600)  # the address may hold a password
    draft.write_text(json.dumps(moved, indent=1), encoding="utf-8")
    put_in_place(draft, settings.DATABASE_FILE)
    _retire(old)


def put_in_place(draft: Path, file: Path) -> None:
    """A rename that a power cut does not undo."""
    flush(draft)
    draft.replace(file)
    flush(file.parent)


def _retire(old: Path) -> None:
    """A folder takes the file's place, so that no program can open it, or make an empty database under its name."""
    kept = old.with_name(f"{old.name}.moved")
    if old.is_file():
        kept.mkdir(mode=0o700, exist_ok=True)
        for suffix in (*SIDE_FILES, ""):
            with suppress(FileNotFoundError):
                os.replace(f"{old}{suffix}", kept / f"before-the-move.sqlite3{suffix}")
    with suppress(FileNotFoundError):  # it is done already
        kept.rename(old)


def _moved() -> dict[str, Any]:
    return json.loads(settings.DATABASE_FILE.read_bytes()) if settings.DATABASE_FILE.exists() else {}


def _is_new(file: Path) -> bool:
    return not file.exists() or Run._meta.db_table not in connection.introspection.table_names()


@cache
def _lock_file(file: Path) -> IO[str]:
    """It stays open, and so locked, until the process ends."""
    return file.with_name(f"{file.name}.lock").open("a+")


def _lock(file: Path, mode: int) -> bool:
    try:
        fcntl.flock(_lock_file(file), mode | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError as error:
        # A full disk must still be usable, and Lustre may be mounted without locks. A move also asks SQLite itself.
        # Opening the database reports a missing folder.
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.ENOSYS, errno.ENOLCK, errno.ENOENT):
            raise
    return True
