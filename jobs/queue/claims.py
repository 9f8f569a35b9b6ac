"""Claiming and committing work items. Every write is conditional, so duplicates and stragglers change nothing."""

import hashlib
import logging
import socket
import time
import uuid
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import timedelta
from pathlib import Path
from typing import TypeVar

from django.conf import settings
from django.db import transaction
from django.db.models import Count, F, Min, QuerySet
from django.db.models.functions import Now
from django.utils import timezone

from jobs.errors import ClaimLost, RunFailed, StorageLost
from jobs.models import Artifact, Episode, LogLine, MetricPoint, Replay, Run, WorkItem
from jobs.queue import backlog, dispatch, lifecycle, requirements, server_turns
from jobs.storage import artifacts, database, paths, storage
from jobs.storage.base import bytes_in

logger = logging.getLogger(__name__)

MAX_ATTEMPTS = 3
SILENT_AFTER = timedelta(seconds=settings.SILENT_SECONDS)  # by the database's clock, since hosts' clocks differ
HEARTBEAT_SECONDS = min(5.0, settings.SILENT_SECONDS / 6)
_REPORT_SECONDS = 1.0

_PENDING, _CLAIMED, _DONE = WorkItem.Status.PENDING, WorkItem.Status.CLAIMED, WorkItem.Status.DONE

Item = TypeVar("Item")


@dataclass
class Claim:
    """One attempt at one work item. Everything that an executor writes goes through it."""

    item: WorkItem
    token: str
    _stored: list[Artifact] = field(default_factory=list, compare=False)  # by the `storing` blocks that are open
    _timing: bool = False
    _counted: float = 0.0  # the share of the progress bar that `counting` has filled
    _report_due: float = 0.0

    @contextmanager
    def writing(self) -> Iterator[Run]:
        """A transaction that opens only while the claim holds. The run's row is locked throughout."""
        with transaction.atomic():
            run = Run.objects.select_for_update().filter(pk=self.item.run_id).first()
            if run is None or not self._held().update(heartbeat_at=Now()):
                raise ClaimLost(f"{self.item.key} is no longer ours")
            Artifact.objects.bulk_create(self._stored, 500, ignore_conflicts=True)
            yield run

    @contextmanager
    def committing(self) -> Iterator[Run]:
        """Like `writing`, and then the item is done, or all ranks are. The last commit finishes the run."""
        with self.writing() as run:
            with _replacing_error(self.item):
                yield run
            (run.items if run.hosts > 1 else self._held()).update(status=_DONE)
            counts = dict(run.items.values_list("status").annotate(items=Count("*")).order_by())
            if not (counts.get(_PENDING) or counts.get(_CLAIMED)):
                _open_next_stage(run)
            total = sum(counts.values()) + backlog.unwritten(run)
            run.update(progress=counts.get(_DONE, 0) / total)
            if counts.keys() == {_DONE}:
                _finish(run)

    @contextmanager
    def storing(self, folder: Path, name: str = "", *, in_parts: bool = False) -> Iterator[tuple[str, int]]:
        """Moves a folder into storage, and yields its path and bytes. The block's transaction records it.

        With `in_parts`, each folder within it is an artifact of its own, which can be deleted alone.
        """
        run_id = self.item.run_id
        path = f"{paths.run_folder(run_id)}/{self.item.attempt_name}{name}"
        parts = {f"{path}/{each.name}": each for each in folder.iterdir()} if in_parts else {path: folder}
        stored = [Artifact(run_id=run_id, path=place, bytes=bytes_in(each)) for place, each in parts.items()]
        recorded = Artifact.objects.filter(path=stored[0].path)
        try:
            storage().put_folder(folder, path)
            self._stored.extend(stored)
            yield path, sum(each.bytes for each in stored)
            if not recorded.exists():
                with self.writing():
                    pass
        except (*database.LOST, StorageLost):
            raise  # the commit may have succeeded. If it has not, tidying sets the files aside
        except Exception:
            if not recorded.exists():
                storage().delete_folder(path)
            raise
        finally:
            self._stored[:] = [each for each in self._stored if each.path not in parts]

    def update_run(self, **fields: object) -> None:
        with self.writing() as run:
            run.update(**fields)

    def warn(self, message: str) -> None:
        """Shows a message on the run's page, once."""
        with self.writing() as run:
            if message not in run.warnings:
                logger.warning("%s", message)
                run.update(warnings=[*run.warnings, message])

    def record_metrics(self, step: int, metrics: Mapping[str, float], progress: float | None = None) -> None:
        """The first `progress`, from 0 to 1, starts the clock, since loading says nothing of the time that is left."""
        with self.writing() as run:
            MetricPoint.objects.bulk_create(
                [MetricPoint(run=run, name=name, step=step, value=value) for name, value in metrics.items()],
                update_conflicts=True,
                update_fields=["value"],
                unique_fields=["run", "name", "step"],
            )
            if progress is not None:
                pace = {} if self._timing else {"paced_from": progress, "paced_since": timezone.now()}
                run.update(progress=progress, **pace)
                self._timing = True

    def counting(self, items: Iterable[Item], total: int) -> Iterator[Item]:
        """Yields the items, and moves the run's progress bar by 1 / `total` after each."""
        for item in items:
            yield item
            self._counted += 1 / max(total, 1)
            if time.monotonic() >= self._report_due:
                self._report_due = time.monotonic() + _REPORT_SECONDS
                self.update_run(progress=min(self._counted, 1))

    def held(self) -> bool:
        return self._held().exists()

    def release(self, cause: str) -> None:
        release(self._held(), cause)

    def _held(self) -> QuerySet[WorkItem]:
        return WorkItem.objects.filter(pk=self.item.pk, claim=self.token, status=_CLAIMED)


def claim_next(run_id: int, holder: str) -> Claim | None:
    with transaction.atomic():
        run = Run.objects.select_for_update().filter(pk=run_id).first()
        item = run.items.filter(status=_PENDING).order_by("id").first() if run and run.active else None
        under_way = run and run.status == Run.Status.RUNNING and not run.serial  # so it waits for nothing
        if not run or not item or not (under_way or dispatch.ready().filter(pk=run_id).exists()):
            return None
        if not server_turns.take(run, holder):
            return None
        backlog.top_up(run)
        now, token = timezone.now(), uuid.uuid4().hex
        won = WorkItem.objects.filter(pk=item.pk, status=_PENDING).update(
            status=_CLAIMED, claim=token, holder=holder, heartbeat_at=Now(), attempts=F("attempts") + 1
        )
        if run.status == Run.Status.QUEUED:
            pace = {"paced_from": F("progress"), "paced_since": now}
            run.update(status=Run.Status.RUNNING, started_at=run.started_at or now, **pace)
        item.attempts, item.claim, item.holder = item.attempts + 1, token, holder
        return Claim(item, token) if won else None


def claim_of(holder: str) -> Claim | None:
    """The rank that a supervisor claimed for its process."""
    item = held_by(holder).first()
    return Claim(item, item.claim) if item else None


def new_holder(worker: str) -> str:
    """Names a run's process, by its host and its worker."""
    return f"{socket.gethostname()}{_mark_of(worker)}{uuid.uuid4().hex[:8]}"


def last_taken_by(worker: str) -> QuerySet[WorkItem]:
    return WorkItem.objects.filter(holder__contains=_mark_of(worker))


def _mark_of(worker: str) -> str:
    return f"/{hashlib.sha256(worker.encode()).hexdigest()[:12]}"


def held_by(holder: str) -> QuerySet[WorkItem]:
    return WorkItem.objects.filter(status=_CLAIMED, holder=holder)


def heartbeat(holder: str) -> None:
    held_by(holder).update(heartbeat_at=Now())
    server_turns.renew(holder)


@transaction.atomic
def release(items: QuerySet[WorkItem], cause: str, *, count_attempt: bool = True) -> int:
    """Hands claimed items back, and fails the run of one that has used its attempts. Returns how many.

    One rank takes the others with it.
    """
    released = 0
    for item in items:
        run = Run.objects.select_for_update().filter(pk=item.run_id).first()
        attempts = item.attempts - (not count_attempt)
        same_claim = WorkItem.objects.filter(pk=item.pk, claim=item.claim, status=_CLAIMED)
        if run is None or not same_claim.update(status=_PENDING, claim="", attempts=attempts):
            continue
        released += 1
        server_turns.leave(item.holder)
        if run.hosts > 1:
            run.items.filter(status=_CLAIMED).update(status=_PENDING, claim="", attempts=attempts)
        if attempts >= MAX_ATTEMPTS:
            lifecycle.fail(item.run_id, f"Gave up on {item.key} after {attempts} attempts. {cause}")
        else:
            what = f"That was {item.key}; all ranks" if run.hosts > 1 else item.key
            LogLine.objects.create(run=run, text=f"{cause} {what} will be taken up again.")
            unattended = Run.objects.filter(pk=item.run_id, status=Run.Status.RUNNING).exclude(items__status=_CLAIMED)
            unattended.update(status=Run.Status.QUEUED)
    return released


def release_silent() -> None:
    silent = WorkItem.objects.filter(status=_CLAIMED, heartbeat_at__lt=Now() - SILENT_AFTER)
    if silent.exists():
        release(silent.all(), "Its worker stopped answering.")


@contextmanager
def _replacing_error(item: WorkItem) -> Iterator[None]:
    """An episode that is retried stays until its successor is committed, which takes over its notes and tags."""
    if (old := Episode.objects.filter(item=item).first()) is None:
        yield
        return
    tags = list(old.tags.all())
    artifacts.discard_paths([old.path, *Replay.objects.filter(episode=old).values_list("path", flat=True)])
    old.delete()
    yield
    for new in Episode.objects.filter(item=item):
        new.notes = old.notes
        new.save(update_fields=["notes"])
        new.tags.set(tags)


def _open_next_stage(run: Run) -> None:
    later = run.items.filter(status=WorkItem.Status.LATER)
    later.filter(stage=later.aggregate(next=Min("stage"))["next"] or 0).update(status=_PENDING)


def _finish(run: Run) -> None:
    try:
        result = run.spec.finish(run)
    except RunFailed as error:
        lifecycle.fail(run.pk, str(error), error.result)
    else:
        now = timezone.now()
        times = {"succeeded_at": run.succeeded_at or now, "finished_at": now, "announce_at": now}
        run.update(status=Run.Status.SUCCEEDED, result=result, **times)
        requirements.renew_for_users_of(run)
