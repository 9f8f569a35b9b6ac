"""Names of datasets and checkpoints: finding, reserving and delivering them."""

import re
from collections.abc import Iterable
from itertools import count
from typing import Any

from django.db import transaction
from django.db.models import Q, QuerySet
from django.utils.text import slugify

from episodes.registry import UnknownName
from jobs.errors import BadParameters
from jobs.models import Dataset, LoggedTraining, Output, Run
from jobs.params import EXPERT, STEP_MARK, ZERO


def available(kind: str) -> QuerySet[Output]:
    """The outputs that exist, or that an active run is making."""
    return Output.objects.filter(Q(ready=True) | Q(run__status__in=Run.ACTIVE), kind=kind)


def find_dataset(name: str, field: str = "dataset") -> Output:
    if output := available(Output.DATASET).filter(name=name).first():
        return output
    raise not_found(Output.DATASET, name, field)


def not_found(kind: str, name: str, field: str, also_known: tuple[str, ...] = ()) -> BadParameters:
    if abandoned := Output.objects.filter(kind=kind, name=name, run__isnull=False).first():
        return BadParameters({field: f"'{name}' was never finished. Retry run {abandoned.run_id} first."})
    known = [*also_known, *available(kind).values_list("name", flat=True)]
    return BadParameters({field: str(UnknownName("policy" if also_known else kind, name, known))})


def unused_name(kind: str, words: str) -> str:
    """A name that the user could have typed: it passes NewName."""
    stem = slugify(re.sub(r"[/:@.]", " ", words), allow_unicode=True)[:90].strip("-_") or kind
    taken = {EXPERT, ZERO, *Output.objects.filter(kind=kind, name__startswith=stem).values_list("name", flat=True)}
    return next(name for number in count(1) if (name := stem if number == 1 else f"{stem}-{number}") not in taken)


def require_free_steps(name: str) -> None:
    """Refuses the name if any like name@1000 is taken. A recipe cannot tell beforehand which steps it will save."""
    if taken := available(Output.CHECKPOINT).filter(name__startswith=name + STEP_MARK).first():
        raise BadParameters({"name": f"There is already a checkpoint named '{taken.name}'. Choose another name."})
    if logged := LoggedTraining.objects.filter(name=name).first():
        raise BadParameters({"name": f"Run {logged.pk} gives this name to its checkpoints. Choose another name."})


@transaction.atomic
def reserve(kind: str, name: str, run: Run | None, policy: dict[str, Any] | None = None) -> Output:
    """A name that a stopped run never delivered is free again. Runs that waited for it do not get the new output."""
    own = {"run": run, "policy": policy or {}}
    # The lock makes the second of two launches wait, and then see the first.
    output, created = Output.objects.select_for_update().get_or_create(kind=kind, name=name, defaults=own)
    if not created:
        if available(kind).filter(name=name).exists():
            raise BadParameters({"name": f"There is already a {kind} named '{name}'. Choose another name."})
        output.delete()
        return reserve(kind, name, run, policy)
    return output


def lock(wanted: Iterable[Output]) -> list[Output]:
    """Until the transaction ends, nobody else can delete these or take their names. Returns those that still exist."""
    return list(Output.objects.select_for_update().filter(pk__in=[each.pk for each in wanted]).order_by("pk"))


def deliver(kind: str, name: str, run: Run | None) -> Output:
    Output.objects.filter(kind=kind, name=name, ready=False).exclude(run=run).delete()  # a stopped run's
    return Output.objects.update_or_create(kind=kind, name=name, defaults={"ready": True, "run": run})[0]


def reserve_version(name: str, run: Run | None) -> Output:
    """Delivers the first checkpoint name that is free, of `name`, `name:v2`, `name:v3`… Call it in a transaction."""
    taken = set(Output.objects.filter(kind=Output.CHECKPOINT, name__startswith=name).values_list("name", flat=True))
    for number in count(1):
        if (version := name if number == 1 else f"{name}:v{number}") not in taken:
            fields = {"run": run, "ready": True}
            output, created = Output.objects.get_or_create(kind=Output.CHECKPOINT, name=version, defaults=fields)
            if created:  # or a colleague has just taken it
                return output
    raise AssertionError


def datasets_needed_by(run: Run) -> QuerySet[Dataset]:
    """A logged training that was resumed on other data has learnt from all of them."""
    return Dataset.objects.filter(name__in=run.needs.filter(kind=Output.DATASET).values("name"))
