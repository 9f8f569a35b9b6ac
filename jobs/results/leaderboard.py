"""Leaderboards: one board per benchmark and fingerprint, derived from episodes."""

import json
import statistics as descriptive
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import combinations
from typing import Any

from jobs.models import Benchmark, Checkpoint, Run
from jobs.params import EXPERT, ZERO, is_url
from jobs.results import fingerprints, leaks, scenes, statistics
from jobs.results.scenes import Result, Scenes

_ROLES = {EXPERT: "ceiling", ZERO: "floor"}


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

    def __post_init__(self) -> None:
        self.value, self.interval = scenes.estimate(self.scenes.values(), self.metric)

    @property
    def run(self) -> Run:
        return self.runs[0]

    @property
    def checkpoint(self) -> Checkpoint | None:
        return self.run.checkpoint

    @property
    def name(self) -> str:
        return row_name(self.run)

    @property
    def role(self) -> str:
        return _ROLES.get(self.run.policy, "")

    @property
    def tasks(self) -> list[str]:
        return self.run.fingerprint.get("tasks", [])

    @cached_property
    def outcomes(self) -> Counter[str]:
        return Counter(result.outcome for result in self.scenes.values())

    @cached_property
    def by_task(self) -> dict[str, list[Result]]:
        grouped: dict[str, list[Result]] = {task: [] for task in self.tasks}
        for (task, *_), result in self.scenes.items():
            grouped.setdefault(task, []).append(result)
        return grouped

    @property
    def partial(self) -> bool:
        """A pooled rate weighs tasks by their counts, so it compares only where those are equal."""
        unequal = len({len(results) for results in self.by_task.values()}) != 1
        return unequal or self.run.status != Run.Status.SUCCEEDED

    @property
    def run_with_errors(self) -> Run:
        """The run to retry. An error that stands is the latest result of its scene."""
        return next((run for run in reversed(self.runs) if run.result.get("errors")), self.run)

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


@dataclass
class Board:
    fingerprint: dict[str, Any]
    metric: str
    rows: list[Row]
    differences: list[str] = field(default_factory=list)  # from the benchmark's first board

    @property
    def digest(self) -> str:
        return fingerprints.digest(self.fingerprint)


def row_name(run: Run) -> str:
    settings = [f"{name} {value}" for name, value in run.execution.items()]
    if is_url(run.policy):
        settings.append(f"run {run.pk}")
    return f"{run.policy} ({', '.join(settings)})" if settings else run.policy


def row_key(run: Run) -> tuple[object, ...]:
    """An address may serve another model tomorrow, so without a label each of its runs is a row of its own."""
    return run.policy, run.checkpoint_id, json.dumps(run.execution, sort_keys=True), is_url(run.policy) and run.pk


def is_rematch(run: Run) -> bool:
    return bool(run.params.get("rematch"))


def counted_runs(benchmark: Benchmark, split: str = "test") -> list[Run]:
    """Without rematches: adding scenes because a test stayed open would inflate its error rate."""
    runs = benchmark.runs.filter(kind="evaluate", split=split, archived=False).exclude(fingerprint={})
    runs = runs.exclude(checkpoint__archived=True).select_related("checkpoint").order_by("pk")
    return [run for run in runs if not is_rematch(run)]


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


def boards(benchmark: Benchmark, split: str = "test") -> list[Board]:
    found: list[Board] = []
    for runs in by_fingerprint(counted_runs(benchmark, split)):
        board = Board(runs[0].fingerprint, benchmark.metric, rank(make_rows(runs, benchmark.metric)))
        if found:
            board.differences = fingerprints.differences(board.fingerprint, found[0].fingerprint)
        found.append(board)
    return found


def rank(rows: Sequence[Row]) -> list[Row]:
    """Rank is 1 plus the number of rows that are significantly better, under Holm's correction over all pairs."""
    whole = [row for row in rows if not row.partial]
    ranked = set_aside_unpaired(whole)
    couples = list(combinations(ranked, 2))
    pairings = [scenes.pair_up(a.scenes, b.scenes, a.metric) for a, b in couples]
    for (a, b), pairing, judgement in zip(couples, pairings, scenes.judge(pairings), strict=True):
        if judgement.p_value < statistics.ALPHA:
            winner, loser = (a, b) if pairing.leader > 0 else (b, a)
            loser.beaten_by.append(winner.name)
        elif judgement.spared:
            (a if judgement.spared > 0 else b).spared_by_errors = True
    for row in ranked:
        # Crashing must not rank better than failing. Such a row's wins still count against the others.
        row.rank = None if row.spared_by_errors else 1 + len(row.beaten_by)
    return sorted(rows, key=lambda row: (row.rank is None, row.rank or 0, row.value is None, -(row.value or 0)))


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
