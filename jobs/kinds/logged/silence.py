"""Marks the logged trainings whose processes have fallen silent."""

import logging
import threading
import time
from datetime import timedelta

from django.conf import settings
from django.db import Error, connection, transaction
from django.utils import timezone

from jobs.models import LoggedTraining, Run
from jobs.queue import lifecycle

logger = logging.getLogger(__name__)


def heartbeat_seconds() -> float:
    return min(10, settings.SILENT_SECONDS / 4)


def mark_vanished() -> None:
    lately = timezone.now() - timedelta(seconds=settings.SILENT_SECONDS)
    silent = LoggedTraining.objects.filter(run__status=Run.Status.RUNNING, seen_at__lt=lately)
    for run_id in list(silent.values_list("pk", flat=True)):
        with transaction.atomic():
            list(Run.objects.select_for_update().filter(pk=run_id).values_list("pk"))  # a heartbeat may be on its way
            if training := silent.filter(pk=run_id).first():
                message = (
                    f"Its process vanished: nothing has come from it since {training.seen_at:%Y-%m-%d %H:%M} UTC. "
                    "If it was only cut off, or its job is requeued, the run goes on by itself."
                )
                silent.filter(pk=run_id).update(vanished=True)
                lifecycle.stop(run_id, Run.Status.FAILED, message)
                training.run.update(finished_at=training.seen_at)


def watch_in_background() -> None:
    """For the web process. Heartbeats come through it, so only it can tell silence from its own absence."""
    threading.Thread(target=_watch, daemon=True).start()


def _watch() -> None:
    while True:
        time.sleep(settings.SILENT_SECONDS)  # in which those that could not be heard before get in touch
        try:
            while True:
                mark_vanished()
                time.sleep(heartbeat_seconds())
        except Error as error:
            logger.warning("Cannot look for trainings that have vanished: %s", error)
            connection.close()
