"""The metric of a set of episodes, in all and by task. Unlike a leaderboard's row, it loads no episode for a rate."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from django.db.models import Count, QuerySet

from jobs.models import Episode
from jobs.results import episode_results, statistics
from jobs.results.grouping import grouped
from jobs.results.metrics import METRICS, Success
from jobs.results.statistics import Interval


@dataclass(frozen=True)
class Figures:
    metric: str
    value: float | None
    interval: Interval | None
    valued_count: int  # the episodes that `value` is over
    outcomes: dict[str, int]

    @property
    def episode_count(self) -> int:
        return sum(self.outcomes.values())

    @property
    def unvalued_count(self) -> int:
        return self.episode_count - self.valued_count


def figures(episodes: QuerySet[Episode], metric: str) -> tuple[Figures, dict[str, Figures]]:
    """Those of all the episodes, and those of each task, the weakest first."""
    columns = ("task", "outcome") if _is_rate(metric) else ("task", "outcome", "score", "total_reward")
    alike = list(episodes.order_by().values(*columns).annotate(n=Count("pk")).values_list(*columns, "n", named=True))
    by_task = {task: _figures(each, metric) for task, each in grouped(alike, lambda each: each.task).items()}
    order = sorted(by_task, key=lambda task: (by_task[task].value is not None, by_task[task].value or 0, task))
    return _figures(alike, metric), {task: by_task[task] for task in order}


def _is_rate(metric: str) -> bool:
    return isinstance(METRICS[metric], Success)


def _figures(alike: Sequence[Any], metric: str) -> Figures:
    """Each of `alike` stands for `n` episodes."""
    outcomes = Counter(success=0, failure=0, error=0)
    for each in alike:
        outcomes[each.outcome] += each.n
    if _is_rate(metric) and (total := outcomes.total()):
        successes = outcomes["success"]
        return Figures(metric, successes / total, statistics.wilson(successes, total), total, dict(outcomes))
    endings = (each for each in alike for _ in range(each.n))
    return Figures(metric, *episode_results.estimate(endings, metric), dict(outcomes))
