"""Takes what a training's process sends: its values, its heartbeat and its end."""

from datetime import timedelta
from typing import Literal

from django.contrib.auth.models import User
from django.db import transaction
from django.utils import timezone
from pydantic import Field

from jobs.errors import Refused
from jobs.kinds.logged import attempts
from jobs.kinds.logged.points import PointWriter, Row, headline
from jobs.models import LoggedAttempt, LoggedTraining, Run
from jobs.params import Line, Params
from jobs.queue import lifecycle
from rollyard.training.protocol import MAX_ERROR, MAX_METRICS, MAX_WARNING, storable


class End(Params):
    status: Literal["succeeded", "failed"]
    error: str = ""
    seconds: float | None = Field(None, ge=0, le=1e9, description="How long the attempt took.")


class Batch(Params):
    number: int = Field(ge=1, lt=2**63, description="Rises within an attempt. A batch that is sent again is ignored.")
    rows: list[Row] = []
    warnings: list[str] = []
    end: End | None = None


class Delivery(Params):
    attempt: Line
    batches: list[Batch] = Field([], description="Without any, this is a heartbeat.")
    late: bool = Field(False, description="The process has ended, and this is what it left in its spool.")


@transaction.atomic
def receive(run_id: int, delivery: Delivery, user: User) -> Run:
    """Raises Refused if the process should stop sending, and DoesNotExist if the run or the attempt is unknown."""
    training = attempts.locked(run_id, user)
    run, current = training.run, training.current
    senders = [attempts.digest(each, delivery.attempt) for each in (user, run.owner) if each]
    if (attempt := training.attempts.filter(key__in=senders).first()) is None:
        raise LoggedAttempt.DoesNotExist
    if run.status == Run.Status.CANCELLED:
        raise Refused(f"Run {run.pk} was cancelled.")
    if attempt != current and not delivery.late:
        raise Refused(f"Another process has resumed run {run.pk}.")
    if attempt.ended:
        return run
    writer, end, began = PointWriter(training, attempt), None, bool(attempt.first_steps)
    for batch in delivery.batches:
        if batch.number > attempt.received and end is None:
            attempt.received, end = batch.number, batch.end
            if attempt == current:
                for row in batch.rows:
                    writer.add(row)
            else:
                writer.add_earlier(batch.rows)
            attempts.warn(run, [storable(warning, MAX_WARNING) for warning in batch.warnings])
    writer.flush()
    if writer.overflowed:
        attempts.warn(run, [f"A run holds at most {MAX_METRICS:,} metrics. Further ones were left out."])
    attempt.ended = end is not None
    if attempt == current:
        _note_that_it_lives(training)
        if delivery.batches:
            _note_progress(training, paced=began)
        if end:
            _end(run, attempt, end)
    if delivery.batches:
        attempt.save()
        training.save()
    run.refresh_from_db()
    return run


def _note_that_it_lives(training: LoggedTraining) -> None:
    if training.vanished:
        training.run.update(status=Run.Status.RUNNING, error="", finished_at=None, announce_at=None)
        training.run.log.create(text="Its process was heard from again.")
    training.seen_at, training.vanished = timezone.now(), False
    training.save(update_fields=["seen_at", "vanished"])


def _note_progress(training: LoggedTraining, *, paced: bool) -> None:
    """An attempt's first values start the clock, since loading says nothing of the time that is left."""
    if training.step is None:
        return
    run, steps = training.run, training.run.params["steps"]
    step = max(training.series.values(), key=lambda series: series["count"], default={"step": training.step})["step"]
    progress = min(1, step / steps) if steps else 0
    pace = {} if paced else {"paced_from": progress, "paced_since": timezone.now()}
    run.update(result={"steps": step, "latest": headline(training.series)}, progress=progress, **pace)


def _end(run: Run, attempt: LoggedAttempt, end: End) -> None:
    error = storable(end.error, MAX_ERROR)
    lifecycle.stop(run.pk, end.status, error)
    if "\n" in error:  # a run's error has room for only the ends of a long traceback
        run.log.create(text=error)
    if end.status == Run.Status.SUCCEEDED:
        run.update(progress=1)
    if end.seconds is not None:  # it may have ended long before this was sent
        run.update(finished_at=min(timezone.now(), attempt.started_at + timedelta(seconds=end.seconds)))
