"""Compares a residual head with its base policy, and an RL fine-tuned checkpoint with the one that it started from."""

from collections.abc import Iterator

from jobs.models import Benchmark, Checkpoint, Run
from jobs.results import comparison, leaderboard, validation
from jobs.results.comparison import PairedTest
from jobs.results.leaderboard import Row

_HEAD_SETTINGS = ("residual_scale", "delta_clip")


def paired_tests_with_parent(child: Checkpoint) -> list[PairedTest]:
    """The checkpoint is `a` in each test, and its parent is `b`. The tests that the checkpoint loses come first."""
    shared = (comparison.compared(comparison.on_shared(pair)[1]) for pair in _comparable_rows(child))
    found = {(test.a.run, test.b.run): test for rows in shared for test in comparison.paired_tests(rows)}
    # The training's page corrects for testing several checkpoints. Reuse its tests, so that the two pages agree.
    for candidate in validation.candidates(child.run) if child.run else ():
        if candidate.checkpoint == child:
            found |= {(test.a.run, test.b.run): test for point in candidate.points if (test := point.against_start)}
    return sorted(
        found.values(),
        key=lambda test: (
            test.winner is not test.b,
            test.a.run.split != "test",
            test.a.run.fingerprint.get("delay", 0),
        ),
    )


def _comparable_rows(child: Checkpoint) -> Iterator[tuple[Row, Row]]:
    evaluated = Run.evaluations().filter(checkpoint=child).order_by("benchmark", "split")
    names = [child.name, child.parent.name if child.parent else ""]
    for pk, split in evaluated.values_list("benchmark", "split").distinct():
        benchmark = Benchmark.objects.get(pk=pk)
        runs = [
            run
            for run in leaderboard.counted_runs(benchmark, split, names)
            if run.checkpoint_id in (child.pk, child.parent_id) and run.checkpoint_id
        ]
        for alike in leaderboard.by_fingerprint(runs):
            rows = [row for row in leaderboard.make_rows(alike, benchmark.metric) if row.rankable]
            for ours in (row for row in rows if row.run.checkpoint == child):
                shared = {name: value for name, value in ours.run.execution.items() if name not in _HEAD_SETTINGS}
                yield from ((ours, row) for row in rows if row.run.checkpoint != child and row.run.execution == shared)
