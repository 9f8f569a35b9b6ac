"""Retrying work while the database restarts, or is out of reach for a while."""

import logging
import time
from collections.abc import Callable
from typing import TypeVar

from django.db import InterfaceError, OperationalError, connection

from jobs.storage import disk

logger = logging.getLogger(__name__)

LOST = (OperationalError, InterfaceError)
_RETRY_SECONDS = 120.0

Result = TypeVar("Result")


def reconnect(error: Exception) -> None:
    logger.warning("The database did not answer: %s", " ".join(str(error).split()))
    if disk.cause_of(error):
        disk.spend_reserve()
    connection.close()


def retrying(work: Callable[[], Result]) -> Result:
    """The work must be idempotent: a commit can succeed and its answer be lost."""
    deadline = time.monotonic() + _RETRY_SECONDS
    while True:
        try:
            return work()
        except LOST as error:
            if time.monotonic() > deadline:
                raise
            reconnect(error)
            time.sleep(0.5)
