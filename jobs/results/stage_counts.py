"""How far a set of episodes get, and why they fail. It reads counts, and no recording."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from django.db.models import Count, Min, QuerySet

from jobs.models import Episode
from jobs.results.grouping import grouped


class Tally(NamedTuple):
    """Episodes that ended alike. The index `episode_endings` begins with the run and these columns."""

    task: str
    outcome: str
    stage: str
    cause: str
    label: str
    episodes: int
    first: int  # the id of the earliest


@dataclass(frozen=True)
class FunnelStep:
    stage: str
    reached: int
    lost: int  # got as far as the stage before, and no further
    lost_at: list[str]  # the values of `stage` that those have


@dataclass(frozen=True)
class Funnel:
    """Of tasks that have the same stages. One over unlike tasks would rise and fall with which of them have a stage."""

    tasks: list[str]
    episodes: int
    steps: list[FunnelStep]

    @property
    def failures(self) -> int:
        return self.episodes - self.steps[-1].reached


@dataclass(frozen=True)
class FailureGroup:
    name: str  # a cause or a label, or "" for the failures without one
    count: int
    tasks: list[str]  # the one with the most of these failures first
    example: int  # the id of the earliest of that task's commonest ending


def tallies(episodes: QuerySet[Episode]) -> list[Tally]:
    columns = Tally._fields[:-2]
    return [Tally(*row) for row in episodes.order_by(*columns).values_list(*columns).annotate(Count("pk"), Min("pk"))]


def stages_passed(stages: Sequence[str], stage: str, outcome: str) -> int:
    """A success has passed them all, whichever were seen. A failure has not, even if it met the goal for a while."""
    if outcome == "success":
        return len(stages)
    return min(stages.index(stage) + 1, len(stages) - 1) if stage in stages else 0


def funnels(counted: Sequence[Tally]) -> list[Funnel]:
    """The one with the most failures comes first. Errors are left out, since they say nothing of the policy."""
    by_task = grouped((each for each in counted if each.stage and each.outcome != "error"), lambda tally: tally.task)
    firsts = Episode.objects.filter(pk__in=[each[0].first for each in by_task.values()])
    stages_of = {task: tuple(stages) for task, stages in firsts.values_list("task", "stages") if stages}
    found = [
        _funnel(stages, tasks, [tally for task in tasks for tally in by_task[task]])
        for stages, tasks in grouped(sorted(stages_of), stages_of.__getitem__).items()
    ]
    return sorted(found, key=lambda funnel: -funnel.failures)


def _funnel(stages: Sequence[str], tasks: list[str], counted: Sequence[Tally]) -> Funnel:
    by_depth = grouped(counted, lambda tally: stages_passed(stages, tally.stage, tally.outcome))
    total = left = sum(tally.episodes for tally in counted)
    steps = []
    for depth, stage in enumerate(stages):
        lost = _summed(by_depth[depth], "stage")
        left -= lost.total()
        steps.append(FunnelStep(stage, left, lost.total(), sorted(lost)))
    return Funnel(tasks, total, steps)


def failure_groups(counted: Sequence[Tally], column: str) -> list[FailureGroup]:
    """By "cause" or by "label". The largest comes first, and the one without a name last."""
    found = []
    failures = (tally for tally in counted if tally.outcome == "failure")
    for name, group in grouped(failures, lambda tally: getattr(tally, column)).items():
        by_task = _summed(group, "task")
        tasks = [task for task, _ in by_task.most_common()]
        typical = max((tally for tally in group if tally.task == tasks[0]), key=lambda tally: tally.episodes)
        found.append(FailureGroup(name, by_task.total(), tasks, typical.first))
    return sorted(found, key=lambda group: (not group.name, -group.count, group.name))


def _summed(counted: Iterable[Tally], column: str) -> Counter[str]:
    sums = Counter[str]()
    for tally in counted:
        sums[getattr(tally, column)] += tally.episodes
    return sums
