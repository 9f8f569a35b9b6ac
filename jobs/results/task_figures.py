"""A run's metric, in all and by task. Unlike a leaderboard's row, it reads one index and loads no episode."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from django.db.models import QuerySet

from jobs.models import Episode, Run
from jobs.results import metrics
from jobs.results.grouping import grouped
from jobs.results.metrics import Metric
from jobs.results.stage_counts import Tally, tallies
from jobs.results.statistics import Interval


@dataclass(frozen=True)
class Figures:
    metric: str
    outcomes: dict[str, int]
    valued_count: int = 0  # the episodes that `value` is over
    value: float | None = None
    interval: Interval | None = None
    lowest: float | None = None
    highest: float | None = None

    @property
    def episode_count(self) -> int:
        return sum(self.outcomes.values())

    @property
    def unvalued_count(self) -> int:
        return max(0, self.episode_count - self.valued_count)  # more may end between the counting and the reading


@dataclass(frozen=True)
class Summary:
    episodes: QuerySet[Episode]
    tallies: list[Tally]
    overall: Figures
    by_task: dict[str, Figures]  # the weakest first


def summary_of(run: Run, perturb: str | None = None) -> Summary:
    """With `perturb`, of those episodes alone that have this condition."""
    episodes, metric = run.episodes.filter(sample=0), metrics.METRICS[metrics.name_for(run)]
    if perturb is not None:
        episodes = episodes.filter(perturb=perturb)
    counted = tallies(episodes)
    of_task = grouped(counted, lambda tally: tally.task)
    values = {task: _values(metric, own, episodes) for task, own in of_task.items()}
    by_task = {task: _figures(metric, own, values[task]) for task, own in of_task.items()}
    order = sorted(by_task, key=lambda task: (by_task[task].value is not None, by_task[task].value or 0, task))
    overall = _figures(metric, counted, np.concatenate([[], *values.values()]))
    return Summary(episodes, counted, overall, {task: by_task[task] for task in order})


def _values(metric: Metric, of_task: Sequence[Tally], episodes: QuerySet[Episode]) -> np.ndarray:
    """What `Metric.value` gives for those of one task's episodes that have a value."""
    if metric.column is None:
        return np.repeat([float(each.outcome == "success") for each in of_task], [each.episodes for each in of_task])
    outcomes = {each.outcome for each in of_task if metric.bounded or each.outcome != "error"}
    stored = episodes.filter(task=of_task[0].task, outcome__in=outcomes).order_by()
    values = np.array(list(stored.values_list(metric.column, flat=True)), float)  # NaN where there is none
    return np.nan_to_num(values) if metric.bounded else values[~np.isnan(values)]


def _figures(metric: Metric, counted: Sequence[Tally], values: np.ndarray) -> Figures:
    outcomes = Counter(success=0, failure=0, error=0)
    for each in counted:
        outcomes[each.outcome] += each.episodes
    if not len(values):
        return Figures(metric.name, dict(outcomes))
    extremes = float(values.min()), float(values.max())
    return Figures(metric.name, dict(outcomes), len(values), metric.mean(values), metric.interval(values), *extremes)
