"""Named locks that hold across threads, processes and hosts, and that end with their holder."""

import errno
import hashlib
import logging
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager

from django.conf import settings
from django.db import connection
from filelock import FileLock

logger = logging.getLogger(__name__)


def exclusive(name: str) -> AbstractContextManager[None]:
    """Blocks no database writer. With SQLite each name leaves an empty file, so use a bounded set of names."""
    return _advisory_lock(name) if connection.vendor == "postgresql" else _file_lock(name)


@contextmanager
def _advisory_lock(name: str) -> Iterator[None]:
    number = int.from_bytes(hashlib.sha256(name.encode()).digest()[:7], "big")
    with connection.cursor() as cursor:
        cursor.execute("SELECT pg_advisory_lock(%s)", [number])
    try:
        yield
    finally:
        with connection.cursor() as cursor:
            cursor.execute("SELECT pg_advisory_unlock(%s)", [number])


@contextmanager
def _file_lock(name: str) -> Iterator[None]:
    with ExitStack() as held:
        try:
            held.enter_context(FileLock(settings.ROLLYARD_HOME / f"locks/{name}.lock"))
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise
            # Deleting is how people free the disk, so it must not wait for room.
            logger.warning("The disk has no room for the lock %s, so the work goes on without it.", name)
        yield
