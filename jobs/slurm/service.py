"""The loop of `rollyard slurm`. It also does the workers' chores, because most of the time none may be online."""

import logging
import threading
import time
from collections.abc import Callable, Mapping

from jobs.errors import Refused
from jobs.models import SlurmJob, Worker
from jobs.queue import claims, lifecycle, webhook
from jobs.slurm.config import Pool
from jobs.slurm.submitter import Submitter
from jobs.storage import database, storage, tidying

logger = logging.getLogger(__name__)

_TIDY_SECONDS = 3600.0


def serve(pools: Mapping[str, Pool], poll_seconds: float, stopping: threading.Event) -> None:
    """Raises Refused if the set-up cannot work."""
    submitter, tidied_at = Submitter(pools), time.monotonic()
    while not stopping.is_set():
        for chore in (submitter.round, claims.release_silent, lifecycle.fail_abandoned, webhook.announce_due):
            _attempt(chore)
        if time.monotonic() - tidied_at > _TIDY_SECONDS:
            tidied_at = time.monotonic()
            _attempt(_tidy)
        stopping.wait(poll_seconds)
    _attempt(submitter.leave)


def _attempt(chore: Callable[[], object]) -> None:
    try:
        chore()
    except Refused:
        raise
    except database.LOST as error:
        database.reconnect(error)
    except Exception:
        logger.exception("A round failed; it will be tried again")


def _tidy() -> None:
    tidying.tidy()
    if not SlurmJob.objects.filter(ended_at=None).exists() and not Worker.online().exclude(run_ids=[]).exists():
        storage().trim_copies()  # which all nodes read
