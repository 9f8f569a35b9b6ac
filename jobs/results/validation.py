"""A training run's checkpoints, and how each did on validation episodes."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from jobs.models import Checkpoint, Run
from jobs.results import comparison, leaderboard, rules
from jobs.results.comparison import PairedTest
from jobs.results.grouping import grouped
from jobs.results.leaderboard import Row


@dataclass
class Point:
    step: int
    row: Row  # one without a `set_name` is not on the curve: it lacks some episodes, or their values
    curve: str  # points of one curve were evaluated alike
    remarks: list[str]  # on the curve's rules
    best: bool = False
    against_start: PairedTest | None = None  # for a training that improves a policy, and so must beat it

    @property
    def value(self) -> float | None:
        return self.row.value

    @property
    def has_weights(self) -> bool:
        return bool(self.row.run.checkpoint and self.row.run.checkpoint.loadable)


@dataclass
class Candidate:
    checkpoint: Checkpoint
    step: int  # of this training
    points: list[Point] = field(default_factory=list)
    pending: list[Run] = field(default_factory=list)
    failed: dict[int | None, Run] = field(default_factory=dict)  # by benchmark, if its latest validation there failed


def candidates(training: Run) -> list[Candidate]:
    found = {each.name: Candidate(each, each.step) for each in training.checkpoints.order_by("step", "pk")}
    improves = training.spec.improves_policy
    start = Checkpoint.objects.filter(name__in=training.needs.values("name")).first() if improves else None
    if start:
        found = {start.name: Candidate(start, 0)} | found
    runs = Run.evaluations().filter(split="validation", archived=False, policy__in=found)
    by_benchmark = defaultdict(list)
    for run in runs.select_related("benchmark", "checkpoint").order_by("pk"):
        if leaderboard.is_replication(run):
            continue
        found[run.policy].failed.pop(run.benchmark_id, None)
        if run.active:
            found[run.policy].pending.append(run)
        elif run.status == Run.Status.FAILED:
            found[run.policy].failed[run.benchmark_id] = run
        elif run.status == Run.Status.SUCCEEDED and run.checkpoint and run.benchmark and not run.execution:
            by_benchmark[run.benchmark].append(run)
    for benchmark, finished in by_benchmark.items():
        groups = leaderboard.by_fingerprint(finished)
        for alike, remarks in zip(groups, rules.remarks_on(groups), strict=True):
            if not (rows := [row for row in leaderboard.make_rows(alike, benchmark.metric) if not row.held_back]):
                continue
            curve = ", ".join([f"Validation {benchmark.metric} on {benchmark.name}", *remarks])
            points = [Point(found[row.policy].step, row, curve, remarks) for row in leaderboard.score_alike(rows)[1]]
            _mark_best([point for point in points if point.row.set_name], improves=improves, start=start)
            for point in points:
                found[point.row.policy].points.append(point)
    return list(found.values())


def curves(found: Sequence[Candidate]) -> dict[str, list[Point]]:
    """Each curve's points by step, under its title."""
    return grouped((point for each in found for point in each.points if point.row.set_name), lambda point: point.curve)


def _mark_best(points: list[Point], *, improves: bool, start: Checkpoint | None) -> None:
    """Marks the best of two or more points. If the training `improves` a policy, the best must also beat it."""
    eligible = points if len(points) > 1 and not improves else []
    if origin := next((point for point in points if point.row.run.checkpoint == start), None):
        later = [point for point in points if point is not origin]
        tests = comparison.paired_tests_between([(each.row, origin.row) for each in later])
        for point, test in zip(later, tests, strict=True):
            point.against_start = test
            if test.winner is point.row:
                eligible.append(point)
    if eligible:  # all are on the curve, so each has a value
        # A tie goes to one that can be evaluated again, and then to the later.
        max(eligible, key=lambda p: (p.value or 0, p.has_weights, p.step, p.row.run.checkpoint_id)).best = True
