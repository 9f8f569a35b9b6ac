"""Begins a logged training, or gives an existing one to a new process."""

import hashlib
import secrets
from collections.abc import Mapping
from datetime import datetime, timedelta
from typing import Annotated, Any

from django.contrib.auth.models import User
from django.core.exceptions import PermissionDenied
from django.db import transaction
from django.db.models import Q
from django.utils import timezone
from pydantic import Field, StrictInt

from jobs.catalog import labels, outputs, provenance
from jobs.errors import BadParameters, Refused
from jobs.kinds.logged.spec import GivenParams, seeds_in
from jobs.models import Dataset, LoggedAttempt, LoggedTraining, Output, Run
from jobs.params import STEP_MARK, Line, Params, validate
from rollyard.training.config import flattened

_JOB_IDS_REPEAT_AFTER = timedelta(days=30)
_MOST_WARNINGS = 20


class ClusterJob(Params):
    id: Line
    restart: int = Field(0, ge=0, lt=2**31, description="How often the job has been requeued.")


class Opening(Params):
    name: Any = "training"  # GivenParams checks these, since a `late` opening goes on without those that are wrong
    config: Any = {}
    dataset: Any = None
    steps: Any = None
    tags: Any = []
    notes: Any = ""
    provenance: dict[str, Any] = {}
    attempt: Line = Field(default_factory=secrets.token_hex, description="Sending it again changes nothing.")
    resume: Annotated[StrictInt, Field(ge=1, lt=2**63)] | Line | None = Field(None, description="An id, or a key.")
    job: ClusterJob | None = None
    age: float = Field(0, ge=0, le=1e9, description="Seconds since the process began this attempt.")
    late: bool = Field(False, description="The training is under way or over, so a wrong setting is only left out.")


def digest(user: User, key: str) -> str:
    """Two people may choose the same key."""
    return hashlib.sha256(f"{user.pk}:{key}".encode()).hexdigest()


def locked(run_id: int, user: User) -> LoggedTraining:
    """Call it in a transaction. Raises DoesNotExist, or PermissionDenied if the user may not write to the run."""
    run = Run.objects.select_for_update().filter(pk=run_id).first()
    training = LoggedTraining.objects.get(run=run_id)
    assert run is not None
    if run.owner_id != user.pk and not user.is_superuser:
        raise PermissionDenied(f"Run {run_id} is somebody else's. Only its owner or an administrator may write to it.")
    training.run = run
    return training


@transaction.atomic
def begin(opening: Opening, user: User) -> LoggedAttempt:
    # Two of a user's processes must not take up one run. With `no_key`, rows that refer to the user can still be added.
    User.objects.select_for_update(no_key=True).get(pk=user.pk)
    if repeated := LoggedAttempt.objects.filter(key=digest(user, opening.attempt)).first():
        return repeated
    params, named, warnings = _checked(opening)
    started = timezone.now() - timedelta(seconds=opening.age)
    if training := _to_resume(opening, params, user, warnings):
        if training.current.started_at <= started:
            _take_over(training, opening, params, started)
    else:
        training = _create(opening, params, user)
        training.run.update(created_at=started, started_at=started)
    if opening.job and not training.job:
        training.job = digest(user, opening.job.id)
        training.save(update_fields=["job"])
    labels.label_new(training.run, named.model_copy(update={"notes": ""}) if training.run.notes else named)
    provenance.record(training.run, provenance.Role.CLIENT, opening.provenance)
    warn(training.run, warnings)
    restart = opening.job.restart if opening.job else 0
    return training.attempts.create(key=digest(user, opening.attempt), started_at=started, restart=restart)


def warn(run: Run, messages: list[str]) -> None:
    if (warnings := list(dict.fromkeys([*run.warnings, *messages]))[-_MOST_WARNINGS:]) != run.warnings:
        run.warnings = warnings
        run.update(warnings=warnings)


def _checked(opening: Opening) -> tuple[GivenParams, labels.Labels, list[str]]:
    given, warnings = opening.model_dump(include={*GivenParams.model_fields, "tags", "notes"}), list[str]()
    while True:
        try:
            named = validate(labels.Labels, {name: given[name] for name in given if name in ("tags", "notes")})
            params = validate(GivenParams, {name: given[name] for name in given if name in GivenParams.model_fields})
            if params.dataset and not Dataset.objects.filter(name=params.dataset).exists():
                unfinished = outputs.find_dataset(params.dataset)
                raise BadParameters({"dataset": f"Run {unfinished.run_id} is still making it."})
            return params, named, warnings
        except BadParameters as error:
            if not opening.late:
                raise
            for name, message in error.errors.items():
                del given[name]
                warnings.append(f"The script's `{name}` was left out. {message}")


def _to_resume(opening: Opening, params: GivenParams, user: User, warnings: list[str]) -> LoggedTraining | None:
    if isinstance(opening.resume, int):
        try:
            return locked(opening.resume, user)
        except (LoggedTraining.DoesNotExist, PermissionDenied) as error:
            problem = f"You have no logged training with the id {opening.resume}."
            if opening.late:
                warnings.append(f"{problem} The script wanted to resume it, and made this run instead.")
                return None
            if isinstance(error, PermissionDenied):
                raise
            raise BadParameters({"resume": problem}) from error
    if opening.resume:
        found = LoggedTraining.objects.filter(key=digest(user, opening.resume)).first()
    else:
        found = _of_the_same_job(opening.job, params, user) if opening.job else None
    return found and locked(found.pk, user)


def _of_the_same_job(job: ClusterJob, params: GivenParams, user: User) -> LoggedTraining | None:
    """A job may hold several trainings. Each is taken up at most once for each time that the job is started."""
    lately = timezone.now() - _JOB_IDS_REPEAT_AFTER
    namesakes = LoggedTraining.objects.filter(job=digest(user, job.id), given_name=params.name, seen_at__gt=lately)
    distances = {}
    for each in namesakes.exclude(attempts__restart=job.restart).select_related("run").order_by("pk"):
        config = each.run.params["config"]
        if seeds_in(config) == seeds_in(params.config):
            distances[each] = len(_changed(config, params.config)), each.run.status == Run.Status.SUCCEEDED
    if not distances:
        return None
    closest = min(distances, key=distances.__getitem__)
    # A requeued script often gets another output folder, or a checkpoint to start from. If it is then most like a
    # training that has finished, it repeats that one, and must not take over the next one of a sweep.
    changes, finished = distances[closest]
    return None if changes and finished else closest


def _changed(before: Mapping[str, Any], after: Mapping[str, Any]) -> list[str]:
    old, new = dict(flattened(before)), dict(flattened(after))
    return [
        f"{name} from {old.get(name)!r} to {new.get(name)!r}" for name in old | new if old.get(name) != new.get(name)
    ]


def _create(opening: Opening, params: GivenParams, user: User) -> LoggedTraining:
    run = Run.objects.create(kind="logged", params={}, status=Run.Status.RUNNING, owner=user)
    key = digest(user, opening.resume) if isinstance(opening.resume, str) else None
    fields = {"run": run, "given_name": params.name, "key": key}
    name, created = params.name, False
    while not created:
        taken = Q(name=name) | Q(name__startswith=name + STEP_MARK)
        if not Output.objects.filter(taken, kind=Output.CHECKPOINT).exists():
            training, created = LoggedTraining.objects.get_or_create(name=name, defaults=fields)
        name = name if created else f"{name}#{run.pk}"
    run.title, run.params = f"Train {name}", params.model_dump(mode="json") | {"name": name}
    run.save(update_fields=["title", "params"])
    _train_on(run, params.dataset)
    return training


def _take_over(training: LoggedTraining, opening: Opening, params: GivenParams, started: datetime) -> None:
    run, ended = training.run, training.run.finished_at or training.seen_at
    # Only somebody who asks for a cancelled run after its cancellation gets it back.
    if run.status == Run.Status.CANCELLED and (opening.resume is None or started < ended):
        raise Refused(f"Run {run.pk} was cancelled.")
    given = params.model_dump(mode="json", exclude={"name"}, exclude_defaults=True)
    run.log.create(text=f"Resumed{'' if training.step is None else f' after step {training.step:,}'}.")
    for change in _changed(run.params["config"], given["config"]) if "config" in given else ():
        run.log.create(text=f"The config changed: {change}.")
    run.update(
        params=run.params | given,
        status=Run.Status.RUNNING,
        error="",
        earlier_seconds=run.earlier_seconds + max(0, (min(ended, started) - (run.started_at or ended)).total_seconds()),
        started_at=started,
        finished_at=None,
        announce_at=None,
    )
    _train_on(run, params.dataset)
    training.seen_at, training.vanished = timezone.now(), False
    training.save(update_fields=["seen_at", "vanished"])


def _train_on(run: Run, name: str | None) -> None:
    """The run needs the dataset, so that nobody deletes it meanwhile."""
    for output in outputs.lock(Output.objects.filter(kind=Output.DATASET, name=name or "")):
        run.needs.add(output)
        run.update(dataset=Dataset.objects.get(name=name), inputs=list(dict.fromkeys([*run.inputs, str(output)])))
