"""A rollout's work items are written a few hundred at a time, as it goes.

Writing all of a large sweep's at launch would hold the database's lock for a minute.
"""

from collections.abc import Iterator
from dataclasses import asdict, dataclass
from itertools import islice
from typing import Any

from jobs.models import Run, WorkItem
from rollyard.keys import EpisodeKey, Split

_AT_LAUNCH = 8  # items of each run, and a sweep has up to 500 runs
_MIN_PENDING, _AT_ONCE = 200, 500


@dataclass(frozen=True)
class EpisodeGrid:
    """A rollout's episodes. They go task by task, because building a task costs more than an episode of it."""

    tasks: list[str]
    split: Split
    seed: int
    episodes: int  # per task

    def __len__(self) -> int:
        return len(self.tasks) * self.episodes

    def items_from(self, first: int) -> Iterator[tuple[str, dict[str, Any]]]:
        for place in range(first, len(self)):
            task, index = self.tasks[place // self.episodes], place % self.episodes
            yield f"{task}/{index}", EpisodeKey(task=task, split=self.split, seed=self.seed, index=index).model_dump()


def begin(run: Run, grid: EpisodeGrid) -> None:
    run.backlog = {"grid": asdict(grid), "written": 0}
    _write(run, _AT_LAUNCH)


def top_up(run: Run) -> None:
    """Keeps enough items pending for every slot to find one. The caller must have locked the run's row."""
    if run.backlog and not run.items.filter(status=WorkItem.Status.PENDING)[_MIN_PENDING:].exists():
        _write(run, _AT_ONCE)


def unwritten(run: Run) -> int:
    return len(EpisodeGrid(**run.backlog["grid"])) - run.backlog["written"] if run.backlog else 0


def _write(run: Run, count: int) -> None:
    grid, first = EpisodeGrid(**run.backlog["grid"]), run.backlog["written"]
    items = islice(grid.items_from(first), count)
    WorkItem.objects.bulk_create(WorkItem(run=run, key=key, payload=payload) for key, payload in items)
    run.backlog = run.backlog | {"written": first + count} if first + count < len(grid) else {}
    run.save(update_fields=["backlog"])
