"""Tells workers about runs. A message is only an id, so sending one twice or losing one does no harm."""

import logging
from collections.abc import Sequence
from datetime import timedelta

from django.db.models import Exists, OuterRef, Q, QuerySet
from django.utils import timezone

from jobs.models import Output, Run, WorkItem
from jobs.queue import server_turns, tunnels

logger = logging.getLogger(__name__)

TASK_NAME = "rollyard.supervise"
_HELD_FOR = timedelta(seconds=15)


def claimable() -> QuerySet[Run]:
    """Active runs that wait for nothing and have work left."""
    return ready().exclude(_held_up())


def ready() -> QuerySet[Run]:
    """The claimable runs, and those that wait only for their turn at a policy server, or for a tunnel."""
    return Run.objects.filter(
        Exists(WorkItem.objects.filter(run=OuterRef("pk"), status=WorkItem.Status.PENDING)),
        ~Exists(Output.objects.filter(needed_by=OuterRef("pk"), ready=False)),
        Q(serial=False) | ~Exists(WorkItem.objects.filter(run=OuterRef("pk"), status=WorkItem.Status.CLAIMED)),
        status__in=Run.ACTIVE,
    )


def awaits_its_turn(run_id: int) -> bool:
    return ready().filter(_held_up(), pk=run_id).exists()


def _held_up() -> Q:
    return server_turns.without_room() | Q(pk__in=Run.objects.filter(tunnels.offline(), status__in=Run.ACTIVE))


def has_stages_to_come(run_id: int) -> bool:
    return WorkItem.objects.filter(run_id=run_id, run__status__in=Run.ACTIVE, status=WorkItem.Status.LATER).exists()


def send(run_id: int, queue: str | None = None) -> None:
    """Wakes any idle worker, or the one whose own queue is given."""
    # Imported here because an inline run never needs Celery.
    from kombu.exceptions import OperationalError

    from jobs.queue.celery import app

    try:
        app.send_task(TASK_NAME, args=[run_id], queue=queue, retry=False)
    except OperationalError as error:
        logger.warning("The broker did not take run %s (%s). It stays queued until a worker finds it.", run_id, error)


def hold_back(run_ids: Sequence[int]) -> None:
    """Keeps workers away for a while. An inline launch renews this for as long as it lives."""
    Run.objects.filter(pk__in=run_ids).update(dispatch_after=timezone.now() + _HELD_FOR)
