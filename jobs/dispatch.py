"""Tells workers about runs. A message is only an id, so sending one twice or losing one does no harm."""

import logging
from collections.abc import Sequence
from datetime import timedelta
from itertools import islice

from django.db.models import Case, Exists, OuterRef, Q, QuerySet, When
from django.utils import timezone

from jobs.models import Output, Run, Worker, WorkItem

logger = logging.getLogger(__name__)

TASK_NAME = "rollyard.supervise"
RESEND_AFTER = timedelta(seconds=5)


def claimable() -> QuerySet[Run]:
    """Active runs that wait for nothing and have work left."""
    return Run.objects.filter(
        Exists(WorkItem.objects.filter(run=OuterRef("pk"), status=WorkItem.Status.PENDING)),
        ~Exists(Output.objects.filter(needed_by=OuterRef("pk"), ready=False)),
        Q(serial=False) | ~Exists(WorkItem.objects.filter(run=OuterRef("pk"), status=WorkItem.Status.CLAIMED)),
        status__in=Run.ACTIVE,
    )


def has_stages_to_come(run_id: int) -> bool:
    return WorkItem.objects.filter(run_id=run_id, run__status__in=Run.ACTIVE, status=WorkItem.Status.LATER).exists()


def should_make_way(run_id: int) -> bool:
    """Of a worker's slot, between two items: whether to leave a training, since other work finds no free slot."""
    waiting = claimable().filter(status=Run.Status.QUEUED, hosts=1).exclude(kind__in=Run.TRAINING)
    return (
        Run.objects.filter(pk=run_id, kind__in=Run.TRAINING, hosts=1).exists()
        and waiting.exists()
        and not any(len(worker.run_ids) < worker.slots for worker in Worker.online())
    )


def free_seats() -> int:
    return sum(worker.free_seats for worker in Worker.online())


def may_assemble(run_id: int) -> bool:
    """Of a run with several ranks. One assembles at a time, so that two never hold half of the workers each."""
    gangs = claimable().filter(hosts__gt=1).order_by("pk")
    first = gangs.filter(status=Run.Status.RUNNING).first() or gangs.filter(hosts__lte=free_seats()).first()
    return first is not None and first.pk == run_id


def send_due(run_id: int | None = None, *, limit: int = 1) -> None:
    """Sends a message for the oldest claimable runs that had none lately. Trainings come last."""
    due = claimable().filter(dispatch_after__lte=timezone.now())
    if run_id is not None:
        due = due.filter(pk=run_id)
    in_turn = due.order_by(Case(When(kind__in=Run.TRAINING, then=1), default=0), "pk").values_list("pk", "hosts")
    startable = (pk for pk, hosts in list(in_turn) if hosts == 1 or may_assemble(pk))
    for due_id in islice(startable, limit):
        if Run.objects.filter(pk=due_id, dispatch_after__lte=timezone.now()).update(
            dispatch_after=timezone.now() + RESEND_AFTER
        ):
            send(due_id)


def send(run_id: int) -> None:
    # Imported here because an inline run never needs Celery.
    from kombu.exceptions import OperationalError

    from jobs.celery import app

    try:
        app.send_task(TASK_NAME, args=[run_id], retry=False)
    except OperationalError as error:
        logger.warning("The broker did not take run %s (%s). It stays queued until a worker finds it.", run_id, error)


def hold_back(run_ids: Sequence[int]) -> None:
    """Keeps workers away for a while. An inline launch renews this for as long as it lives."""
    Run.objects.filter(pk__in=run_ids).update(dispatch_after=timezone.now() + 3 * RESEND_AFTER)
