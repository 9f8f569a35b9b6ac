"""Detects a full disk, and keeps the room that SQLite needs in order to record it.

Failing, cancelling and deleting a run are all writes. So a reserve of space lies beside a SQLite database, and is
given up piece by piece once the disk is full. Runs stop until it can be made whole again, so they do not use it up.
"""

import errno
import os
import shutil
import socket
import tempfile
from contextlib import suppress
from pathlib import Path

from django.conf import settings
from django.db import DatabaseError, connection

from jobs.errors import is_disk_full

FULL_STATUS = errno.ENOSPC  # the exit status of a run's process that found the disk full
_LOW_BYTES = 2**20
_PIECES, _PIECE_BYTES = 16, 2 * 2**20
_PROBE_BYTES = 2**16
_SQLITE_FULL, _POSTGRESQL_FULL = "SQLITE_FULL", "53100"


def cause_of(error: BaseException) -> str | None:
    """A short message if the error came from a full disk. Many libraries do not say so, so this also looks."""
    reported = error.__cause__ if isinstance(error, DatabaseError) else None
    if getattr(reported, "sqlstate", None) == _POSTGRESQL_FULL:
        return "The disk is full on the database's server. Free some space there, then retry."
    if folder := full_folder():
        return describe(folder)
    if is_disk_full(error) or getattr(reported, "sqlite_errorname", None) == _SQLITE_FULL:
        # What was half written has been removed, so some space is free again.
        return describe(min([*_folders(), Path(tempfile.gettempdir())], key=_free_bytes))
    return None


def describe(folder: Path) -> str:
    return f"The disk is full on {socket.gethostname()}, at {folder}. Free some space, then retry."


def full_folder() -> Path | None:
    """The home or the storage, if a run could not write there."""
    return short_of_room() or next((folder for folder in _folders() if _refuses_writes(folder)), None)


def short_of_room() -> Path | None:
    """The folder of a SQLite database whose disk has little but the reserve left. It is quick to ask."""
    if (folder := _database_folder()) and _free_bytes(folder) < _LOW_BYTES + len(_spent_pieces(folder)) * _PIECE_BYTES:
        return folder
    return None


def restore_reserve() -> None:
    """Makes the reserve whole, if there is room."""
    if (folder := _database_folder()) is None or short_of_room():
        return
    for piece in _spent_pieces(folder):
        try:
            piece.parent.mkdir(exist_ok=True)
            _allocate(piece)
        except OSError as error:
            if not is_disk_full(error):
                raise
            piece.unlink(missing_ok=True)
            return


def make_room() -> None:
    """Call it before using the database, which on a full disk cannot even be opened."""
    if (folder := _database_folder()) and _free_bytes(folder) < _LOW_BYTES:
        spend_reserve()


def spend_reserve(*, whole: bool = False) -> None:
    if folder := _database_folder():
        kept = [piece for piece in _pieces(folder) if piece.exists()]
        for piece in kept if whole else kept[-1:]:
            piece.unlink(missing_ok=True)


def _database_folder() -> Path | None:
    return Path(connection.settings_dict["NAME"]).parent if connection.vendor == "sqlite" else None


def _folders() -> list[Path]:
    home = settings.ROLLYARD_HOME
    return [folder for folder in (home, Path(settings.MEDIA_ROOT), settings.SCRATCH) if folder.is_dir()]


def _pieces(folder: Path) -> list[Path]:
    """The files of the reserve. They take at most an eighth of a small disk."""
    count = min(_PIECES, shutil.disk_usage(folder).total // 8 // _PIECE_BYTES)
    return [folder / "reserve" / str(number) for number in range(count)]


def _spent_pieces(folder: Path) -> list[Path]:
    return [piece for piece in _pieces(folder) if not piece.exists()]


def _allocate(piece: Path) -> None:
    with piece.open("wb") as file:
        if hasattr(os, "posix_fallocate"):
            with suppress(OSError):  # not every file system can, and the write below meets any other fault again
                return os.posix_fallocate(file.fileno(), 0, _PIECE_BYTES)
        file.write(os.urandom(_PIECE_BYTES))  # which no file system can compress away
    return None


def _free_bytes(folder: Path) -> int:
    return shutil.disk_usage(folder).free


def _refuses_writes(folder: Path) -> bool:
    """Only a write shows a quota, or a lack of inodes."""
    try:
        with tempfile.TemporaryFile(dir=folder) as probe:
            probe.write(os.urandom(_PROBE_BYTES))
    except OSError as error:
        return is_disk_full(error)
    return False
