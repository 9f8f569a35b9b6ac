"""A correction head against its base, wherever both have been played alike."""

from collections.abc import Iterator

from jobs.models import Benchmark, Checkpoint
from jobs.results import comparison, leaderboard
from jobs.results.comparison import Duel
from jobs.results.leaderboard import Row

_OF_THE_HEAD = ("residual_scale", "delta_clip")


def duels_with_base(head: Checkpoint) -> list[Duel]:
    """The head is `a` in each. Its losses come first, then test scenes."""
    found = [duel for couple in _couples(head) for duel in comparison.duels(couple) if duel.pairing.pairs]
    return sorted(
        found,
        key=lambda duel: (
            duel.winner is not duel.b,
            duel.a.run.split != "test",
            duel.a.run.fingerprint.get("delay", 0),
        ),
    )


def _couples(head: Checkpoint) -> Iterator[tuple[Row, Row]]:
    played = (
        head.used_by.filter(kind="evaluate").order_by("benchmark", "split").values_list("benchmark", "split").distinct()
    )
    for pk, split in played:
        benchmark = Benchmark.objects.get(pk=pk)
        runs = [
            run
            for run in leaderboard.counted_runs(benchmark, split, [head.name, head.parent.name if head.parent else ""])
            if run.checkpoint_id in (head.pk, head.parent_id) and run.checkpoint_id
        ]
        for alike in leaderboard.by_fingerprint(runs):
            rows = [row for row in leaderboard.make_rows(alike, benchmark.metric) if not row.partial]
            for ours in (row for row in rows if row.checkpoint == head):
                shared = {name: value for name, value in ours.run.execution.items() if name not in _OF_THE_HEAD}
                yield from ((ours, row) for row in rows if row.checkpoint != head and row.run.execution == shared)
