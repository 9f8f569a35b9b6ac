"""What a worker must have to roll out in a simulator, or to replay a dataset's episodes."""

from collections.abc import Iterable

from django.db.models import F, Min, QuerySet

from jobs.catalog import installations
from jobs.models import Benchmark, Episode, Output, Requirement, Run
from jobs.models.requirements import RENDERER
from jobs.storage import storage
from rollyard.recording import Recording
from simulators.registry import simulators


def of_simulators(names: Iterable[str]) -> list[Requirement]:
    known, ordered = simulators.loaded(), sorted(names)
    renders = any(name not in known or known[name].renders for name in ordered)
    return [*map(installations.requirement, ordered), *([RENDERER] if renders else [])]


def simulators_of(episodes: QuerySet[Episode]) -> set[str]:
    benchmarks = Benchmark.objects.filter(pk__in=episodes.values("run__benchmark"))
    return {each.simulator for each in benchmarks if not each.has_own_evaluator}


def to_fill_frames(needs: Iterable[Output]) -> list[Requirement]:
    """For a run that `needs_frames`: the simulators that must replay the episodes of its datasets."""
    datasets = [output.name for output in needs if output.kind == Output.DATASET]
    sparse = Episode.objects.filter(datasets__name__in=datasets, frames__lt=F("steps"))
    found = simulators_of(sparse)
    # An imported download names its simulator only in its recordings.
    for (path,) in sparse.filter(run__benchmark=None).values("run").annotate(one=Min("path")).values_list("one"):
        found.add(Recording(storage().local_path(path)).info.conditions.get("simulator", ""))
    return of_simulators(found & set(installations.usable()))  # with any other, the run is to fail and say why


def renew_for_users_of(maker: Run) -> None:
    """What a dataset takes to replay is known only once it exists."""
    for run in Run.objects.filter(status__in=Run.ACTIVE, needs__run=maker, needs_frames=True):
        run.update(requires=list(dict.fromkeys([*run.requires, *to_fill_frames(run.needs.all())])))
