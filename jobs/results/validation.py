"""A training run's checkpoints, and how each did on validation scenes."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from jobs.models import Checkpoint, Run
from jobs.results import leaderboard, scenes
from jobs.results.statistics import Interval


@dataclass
class Point:
    step: int
    run: Run
    curve: str  # points of one curve were played alike, on the same scenes
    metric: str
    value: float
    interval: Interval | None
    best: bool = False


@dataclass
class Candidate:
    checkpoint: Checkpoint
    step: int  # of this training
    points: list[Point] = field(default_factory=list)
    pending: list[Run] = field(default_factory=list)


def candidates(training: Run) -> list[Candidate]:
    found = {each.name: Candidate(each, each.step) for each in training.checkpoints.order_by("step")}
    if training.kind == "reinforce":
        start = Checkpoint.objects.filter(name__in=training.needs.values("name"))
        found = {each.name: Candidate(each, 0) for each in start} | found
    runs = Run.objects.filter(kind="evaluate", split="validation", archived=False, policy__in=found)
    by_benchmark = defaultdict(list)
    for run in runs.select_related("benchmark", "checkpoint").order_by("pk"):
        if leaderboard.is_rematch(run):
            continue
        if run.active:
            found[run.policy].pending.append(run)
        elif run.status == Run.Status.SUCCEEDED and run.checkpoint and run.benchmark and not run.execution:
            by_benchmark[run.benchmark].append(run)
    for benchmark, finished in by_benchmark.items():
        for number, alike in enumerate(leaderboard.by_fingerprint(finished), start=1):
            rows = leaderboard.make_rows(alike, benchmark.metric)
            # A checkpoint must not win by having met easier scenes, so only those that all have played count.
            shared = set.intersection(*(set(row.scenes) for row in rows))
            curve = f"Validation {benchmark.metric} on {benchmark.name}" + f" (setting {number})" * (number > 1)
            points = []
            for row in rows:
                value, interval = scenes.estimate((row.scenes[key] for key in shared or row.scenes), benchmark.metric)
                points.append(Point(found[row.run.policy].step, row.run, curve, benchmark.metric, value or 0, interval))
                found[row.run.policy].points.append(points[-1])
            max(points, key=lambda point: (point.value, point.step)).best = True  # a tie goes to the later
    return list(found.values())


def curves(found: Sequence[Candidate]) -> Iterator[tuple[str, str, list[Point]]]:
    """(title, metric, points by step)."""
    by_curve = defaultdict(list)
    for candidate in found:
        for point in candidate.points:
            by_curve[point.curve].append(point)
    for title, points in by_curve.items():
        yield title, points[0].metric, points
