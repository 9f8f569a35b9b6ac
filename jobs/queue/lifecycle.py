"""Stopping and restarting runs. Workers learn of a change by reading the database, never from a message."""

from typing import Any

from django.db import transaction
from django.db.models import Max, QuerySet
from django.utils import timezone

from jobs.catalog import outputs
from jobs.errors import Refused
from jobs.models import Episode, Output, Run, WorkItem
from jobs.models.devices import Basis
from jobs.params import validate
from jobs.queue import backlog, dispatch, placement, tunnels

_LONGEST_ERROR = 2000


def cancel(run: Run) -> None:
    if not stop(run.pk, Run.Status.CANCELLED):
        raise Refused(f"Run {run.pk} has already ended.")


def fail(run_id: int, message: str, result: dict[str, Any] | None = None) -> None:
    stop(run_id, Run.Status.FAILED, message, result=result or {})


@transaction.atomic
def stop(run_id: int, status: str, message: str = "", **fields: Any) -> bool:
    """Ends an active run, voids its claims, and ends the runs that wait on what it will now never make."""
    active, now = Run.objects.filter(pk=run_id, status__in=Run.ACTIVE), timezone.now()
    if (run := active.select_for_update().first()) is None:
        return False
    verb = "failed" if status == Run.Status.FAILED else "was cancelled"
    if run.succeeded_at:
        # Only its errors were being retried, and each is still there unless it has been replaced.
        run.items.exclude(status=WorkItem.Status.DONE).update(status=WorkItem.Status.DONE, claim="")
        message = f"The retry of its errors {verb}, so those that are left still count. {message}".strip()
        status, fields = Run.Status.SUCCEEDED, {"result": run.spec.finish(run), "progress": 1}
    active.update(status=status, error=_shortened(message), finished_at=now, announce_at=now, **fields)
    run.items.filter(status=WorkItem.Status.CLAIMED).update(status=WorkItem.Status.PENDING, claim="")
    for waiting in Run.objects.filter(status__in=Run.ACTIVE, needs__run_id=run_id, needs__ready=False).distinct():
        reason = f"It was waiting for run {run_id}, which {verb}. Retrying that run retries this one too."
        stop(waiting.pk, status, reason, stopped_by_id=run_id)
    return True


def fail_abandoned() -> None:
    minutes = tunnels.GIVE_UP_AFTER.total_seconds() / 60
    for run_id in tunnels.abandoned():
        fail(run_id, f"The process that served its policy has gone, and has not connected for {minutes:g} minutes.")


def _shortened(message: str) -> str:
    """Keeps both ends, because a message begins with what failed and ends with its cause."""
    message, half = message.replace("\0", ""), _LONGEST_ERROR // 2 - 2
    return message if len(message) <= _LONGEST_ERROR else f"{message[:half]} … {message[-half:]}"


def retry_obstacle(run: Run) -> str | None:
    """Why the run cannot be retried now, or None if it can."""
    if run.active:
        return f"Run {run.pk} is still {run.status}."
    if run.status == Run.Status.SUCCEEDED and not (run.spec.retries_errors and run.result.get("errors")):
        return f"Run {run.pk} succeeded, so there is nothing to retry. Clone it to run it again."
    if run.reported_by:
        return f"Run {run.pk} ran in another home. Retry it there and push it again, which replaces its errors here."
    if run.tunnel_id:
        return f"The policy of run {run.pk} ran in a process that has ended. Call rollyard.{run.kind} again."
    if run.report_entries.exists():
        return f"A report pins run {run.pk}, so its episodes must stay as they are. Clone it instead."
    if lost := lost_input(run):
        return lost
    if obstacle := run.spec.retry_obstacle(run):
        return obstacle
    for output in run.needs.filter(ready=False).exclude(run__status__in=Run.ACTIVE):
        return f"Run {run.pk} needs the {output}, which was never finished. Retry run {output.run_id} first."
    unfinished = run.items.exclude(status=WorkItem.Status.DONE)
    if not unfinished.exists() and not run.episodes.filter(outcome="error").exists():
        return f"Run {run.pk} did all its work, and would end the same way. Clone it and change its settings."
    if run.params.get("name") and not run.outputs.filter(name=run.params["name"]).exists():
        return f"'{run.params['name']}' has been deleted, or another run has taken its name. Clone this run instead."
    return None


def lost_input(run: Run) -> str | None:
    """A message if one of the run's inputs has been deleted, or else None."""
    for name in run.deleted_inputs():
        kind, _, bare_name = name.partition(" ")
        if Output.objects.filter(kind=kind, name=bare_name).exists():
            return (
                f"Run {run.pk} was launched on the {name}, which has been deleted or was never finished. "
                f"The {kind} that has this name now is another one. To use that, launch a new run."
            )
        return f"Run {run.pk} was launched on the {name}, which has been deleted."
    return None


@transaction.atomic
def retry(run: Run, *, inline: bool = False) -> None:
    """Takes the run up where it stopped. An episode that ended in an error stays until it has been replaced."""
    run = Run.objects.select_for_update().get(pk=run.pk)
    outputs.lock([*run.needs.all(), *run.outputs.all()])
    if obstacle := retry_obstacle(run):
        raise Refused(obstacle)
    errors = run.episodes.filter(outcome="error")
    if run.items.filter(stage__gt=0).exists():
        errors = _reopen_stage(run, errors)
    run.items.filter(episode__in=errors).update(status=WorkItem.Status.PENDING)
    pending = run.items.exclude(status=WorkItem.Status.DONE).update(attempts=0)
    run.update(
        status=Run.Status.QUEUED,
        error="",
        result={},
        stopped_by=None,
        faults=[],
        progress=(run.items.count() - pending) / (run.items.count() + backlog.unwritten(run)),
        earlier_seconds=run.seconds_taken or 0,
        started_at=None,
        finished_at=None,
        dispatch_after=timezone.now(),
    )
    if run.gpu_basis == Basis.OVERFLOWED:  # it still needs a GPU to itself, but memory may have been freed since
        run.update(gpu_megabytes=placement.stated_megabytes(run))
    for waiting in run.stopped.all():
        if retry_obstacle(waiting) is None:
            retry(waiting)
    if inline:  # the caller does the work
        dispatch.hold_back([run.pk])
    else:
        transaction.on_commit(lambda: dispatch.send(run.pk), robust=True)


def _reopen_stage(run: Run, errors: QuerySet[Episode]) -> QuerySet[Episode]:
    """The errors that no finished item has built on. Items of later stages wait for them again."""
    done = run.items.filter(status=WorkItem.Status.DONE).aggregate(stage=Max("stage", default=0))["stage"]
    errors = errors.filter(item__stage=done)
    if errors.exists():
        run.items.filter(stage__gt=done).update(status=WorkItem.Status.LATER)
    return errors


def cancel_all(runs: QuerySet[Run]) -> int:
    """Returns how many were active. The latest goes first, so each is cancelled in its own right."""
    return sum(stop(run.pk, Run.Status.CANCELLED) for run in runs.order_by("-pk"))


def retry_all(runs: QuerySet[Run]) -> int:
    """Retries those that can be, each before the runs that wait for it. Returns how many are active again."""
    stopped = list(runs.exclude(status__in=Run.ACTIVE).order_by("pk"))
    for run in stopped:
        run.refresh_from_db()
        if retry_obstacle(run) is None:
            retry(run)
    return Run.objects.filter(pk__in=[run.pk for run in stopped], status__in=Run.ACTIVE).count()


def retry_obstacles(runs: QuerySet[Run]) -> list[str]:
    """Why each of these that has failed or was cancelled cannot be retried."""
    stopped = runs.filter(status__in=[Run.Status.FAILED, Run.Status.CANCELLED]).order_by("pk")
    return [obstacle for run in stopped if (obstacle := retry_obstacle(run))]


def cloned_params(run: Run) -> dict[str, Any]:
    """The run's parameters for a new launch. An output needs a name of its own, so that is left out."""
    params = validate(run.spec.form_model(run.params), run.params)
    return params.model_dump(mode="json", exclude={"name"}, exclude_none=True)
