"""The rows of a leaderboard and their ranks, derived from episodes."""

import json
import statistics as descriptive
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Protocol

from django.db.models import QuerySet

from jobs.models import Benchmark, Checkpoint, Run
from jobs.params import EXPERT, ZERO, is_url
from jobs.results import fingerprints, leaks, round_robin, scenes
from jobs.results.scenes import Result, Scenes
from jobs.results.statistics import Interval

_ROLES = {EXPERT: "ceiling", ZERO: "floor"}

TaskFigures = dict[str, tuple[float | None, Interval | None, int]]  # task → value, interval, scenes


@dataclass(eq=False)
class Row:
    """A policy with its execution settings, pooled over its runs."""

    runs: Sequence[Run]
    scenes: Scenes
    metric: str
    rank: int | None = None
    beaten_by: list[str] = field(default_factory=list)
    spared_by_errors: bool = False  # it would rank lower had its errors been failures
    unpaired: bool = False  # it is outside the largest set of rows that all share scenes
    numbered: bool = False  # another row beside it has the same policy and settings

    def __post_init__(self) -> None:
        self.value, self.interval = scenes.estimate(self.scenes.values(), self.metric)

    @property
    def run(self) -> Run:
        return self.runs[0]

    @property
    def run_ids(self) -> list[int]:
        return [run.pk for run in self.runs]

    @property
    def policy(self) -> str:
        return self.run.policy

    @property
    def checkpoint_id(self) -> int | None:
        return self.run.checkpoint_id

    @property
    def checkpoint(self) -> Checkpoint | None:
        return self.run.checkpoint

    @property
    def name(self) -> str:
        return row_name(self.run, numbered=self.numbered)

    @property
    def role(self) -> str:
        return _ROLES.get(self.run.policy, "")

    @property
    def tasks(self) -> list[str]:
        return self.run.fingerprint.get("tasks", [])

    @cached_property
    def outcomes(self) -> Counter[str]:
        return Counter(result.outcome for result in self.scenes.values())

    @property
    def scene_count(self) -> int:
        return len(self.scenes)

    @property
    def successes(self) -> int:
        return self.outcomes["success"]

    @property
    def errors(self) -> int:
        return self.outcomes["error"]

    @property
    def repeatable(self) -> bool:
        return all(run.repeatable for run in self.runs)

    @cached_property
    def by_task(self) -> dict[str, list[Result]]:
        grouped: dict[str, list[Result]] = {task: [] for task in self.tasks}
        for (task, *_), result in self.scenes.items():
            grouped.setdefault(task, []).append(result)
        return grouped

    @cached_property
    def task_figures(self) -> TaskFigures:
        return {task: (*scenes.estimate(results, self.metric), len(results)) for task, results in self.by_task.items()}

    @property
    def unfinished(self) -> bool:
        return self.run.status != Run.Status.SUCCEEDED

    @property
    def partial(self) -> bool:
        """A pooled rate weighs tasks by their counts, so it compares only where those are equal."""
        return self.unfinished or len({len(results) for results in self.by_task.values()}) != 1

    @property
    def run_to_retry(self) -> int:
        """An error that stands is the latest result of its scene."""
        return next((run for run in reversed(self.runs) if run.result.get("errors")), self.run).pk

    @cached_property
    def scenes_trained_on(self) -> int:
        return leaks.trained_on(self.runs, self.scenes)

    @property
    def solved_at_reset(self) -> int:
        return sum(result.solved_at_reset for result in self.scenes.values())

    @property
    def steps_to_success(self) -> float | None:
        return _median(result.steps for result in self.scenes.values() if result.outcome == "success")

    @property
    def action_change(self) -> float | None:
        return _median(result.action_change for result in self.scenes.values())

    @property
    def inference_ms(self) -> float | None:
        return _median(result.inference_ms for result in self.scenes.values())


class _Placed(Protocol):
    rank: int | None
    value: float | None


def by_rank(row: _Placed) -> tuple[float, ...]:
    return row.rank is None, row.rank or 0, row.value is None, -(row.value or 0)


def row_name(run: Run, *, numbered: bool = False) -> str:
    settings = [f"{name} {value}" for name, value in run.execution.items()]
    if numbered or is_url(run.policy):
        settings.append(f"run {run.pk}")
    return f"{run.policy} ({', '.join(settings)})" if settings else run.policy


def row_key(run: Run) -> tuple[object, ...]:
    """An address may serve another model tomorrow, so without a label each of its runs is a row of its own."""
    return run.policy, run.checkpoint_id, json.dumps(run.execution, sort_keys=True), is_url(run.policy) and run.pk


def is_rematch(run: Run) -> bool:
    return bool(run.params.get("rematch"))


def evaluations(split: str) -> QuerySet[Run]:
    shelved = Checkpoint.objects.filter(archived=True)
    return Run.objects.filter(kind="evaluate", split=split, archived=False).exclude(checkpoint__in=shelved)


def counted(runs: QuerySet[Run]) -> list[Run]:
    """Without rematches: adding scenes because a test stayed open would inflate its error rate."""
    light = runs.select_related("checkpoint").defer("preflight", "checkpoint__info").order_by("pk")
    return [run for run in light if not is_rematch(run)]


def counted_runs(benchmark: Benchmark, split: str, policies: Iterable[str]) -> list[Run]:
    runs = counted(evaluations(split).filter(benchmark=benchmark, policy__in=policies))
    return [run for run in runs if run.fingerprint]


def rows_alone(runs: Sequence[Run], metrics: Sequence[str]) -> list[Row]:
    by_run = scenes.load_by_run(run.pk for run in runs)
    return [Row([run], by_run[run.pk], metric) for run, metric in zip(runs, metrics, strict=True)]


def make_rows(runs: Sequence[Run], metric: str) -> list[Row]:
    """Pools the runs of each row, which must share a fingerprint. Unfinished runs show only where none succeeded."""
    grouped: dict[object, list[Run]] = defaultdict(list)
    for run in runs:
        grouped[row_key(run)].append(run)
    chosen = [[run for run in group if run.status == Run.Status.SUCCEEDED] or group[-1:] for group in grouped.values()]
    by_run = scenes.load_by_run(run.pk for group in chosen for run in group)
    return [Row(group, scenes.pool(by_run[run.pk] for run in group), metric) for group in chosen]


def by_fingerprint(runs: Iterable[Run]) -> list[list[Run]]:
    """The group with most policies comes first."""
    grouped: dict[str, list[Run]] = defaultdict(list)
    for run in runs:
        grouped[fingerprints.digest(run.fingerprint)].append(run)
    return sorted(grouped.values(), key=lambda group: -len({row_key(run) for run in group}))


def rank(rows: Sequence[Row]) -> list[Row]:
    """Rank is 1 plus the number of rows that are significantly better, under Holm's correction over all pairs."""
    whole = [row for row in rows if not row.partial]
    ranked = set_aside_unpaired(whole)
    verdicts, names = round_robin.judge([row.scenes for row in ranked], rows[0].metric), [row.name for row in ranked]
    for row, beaten, spared in zip(ranked, *verdicts, strict=True):
        row.beaten_by, row.spared_by_errors = [names[place] for place in beaten.nonzero()[0].tolist()], bool(spared)
        # Crashing must not rank better than failing. Such a row's wins still count against the others.
        row.rank = None if spared else 1 + len(row.beaten_by)
    return sorted(rows, key=by_rank)


def set_aside_unpaired(rows: Sequence[Row]) -> list[Row]:
    """Returns the largest set of rows that all share scenes, and marks the rest, which those could never beat."""
    sharing = [rows[place] for place in scenes.largest_sharing([row.scenes for row in rows])]
    if len(sharing) == 1 < len(rows):
        sharing = []
    for row in rows:
        row.unpaired = row not in sharing
    return sharing


def _median(values: Iterable[float | None]) -> float | None:
    present = [value for value in values if value is not None]
    return descriptive.median(present) if present else None
