"""A correction head against its base, and GRPO's checkpoint against its start, wherever both were evaluated alike."""

from collections.abc import Iterator

from jobs.models import Benchmark, Checkpoint, Run
from jobs.results import comparison, leaderboard, validation
from jobs.results.comparison import PairedTest
from jobs.results.leaderboard import Row

_OF_THE_HEAD = ("residual_scale", "delta_clip")


def paired_tests_with_parent(head: Checkpoint) -> list[PairedTest]:
    """The head is `a` in each, and both are scored on the episodes that they share. Its losses come first."""
    shared = (comparison.compared(comparison.on_shared(couple)[1]) for couple in _couples(head))
    found = {(test.a.run, test.b.run): test for rows in shared for test in comparison.paired_tests(rows)}
    # Its training's page allows for that training's other checkpoints, and the two pages must give one verdict.
    for candidate in validation.candidates(head.run) if head.run else ():
        if candidate.checkpoint == head:
            found |= {(test.a.run, test.b.run): test for point in candidate.points if (test := point.against_start)}
    return sorted(
        found.values(),
        key=lambda test: (
            test.winner is not test.b,
            test.a.run.split != "test",
            test.a.run.fingerprint.get("delay", 0),
        ),
    )


def _couples(head: Checkpoint) -> Iterator[tuple[Row, Row]]:
    played = (
        Run.evaluations()
        .filter(checkpoint=head)
        .order_by("benchmark", "split")
        .values_list("benchmark", "split")
        .distinct()
    )
    for pk, split in played:
        benchmark = Benchmark.objects.get(pk=pk)
        runs = [
            run
            for run in leaderboard.counted_runs(benchmark, split, [head.name, head.parent.name if head.parent else ""])
            if run.checkpoint_id in (head.pk, head.parent_id) and run.checkpoint_id
        ]
        for alike in leaderboard.by_fingerprint(runs):
            rows = [row for row in leaderboard.make_rows(alike, benchmark.metric) if row.contends]
            for ours in (row for row in rows if row.checkpoint == head):
                shared = {name: value for name, value in ours.run.execution.items() if name not in _OF_THE_HEAD}
                yield from ((ours, row) for row in rows if row.checkpoint != head and row.run.execution == shared)
