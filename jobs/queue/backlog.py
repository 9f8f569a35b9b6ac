"""A rollout's work items are written a few hundred at a time, as it goes.

Writing all of a large sweep's at launch would hold the database's lock for a minute.
"""

from collections.abc import Iterator, Sequence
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
    # If given, each task's episodes are done once for each of these, which is in their payloads beside `key`.
    passes: Sequence[dict[str, Any]] = ()

    def __len__(self) -> int:
        return len(self.tasks) * max(1, len(self.passes)) * self.episodes

    def items_from(self, first: int) -> Iterator[tuple[str, dict[str, Any]]]:
        for place in range(first, len(self)):
            block, index = divmod(place, self.episodes)
            task, number = divmod(block, max(1, len(self.passes)))
            key = EpisodeKey(task=self.tasks[task], split=self.split, seed=self.seed, index=index)
            if self.passes:
                yield f"{key.task}/{index}/pass {number + 1}", {"key": key.model_dump(), **self.passes[number]}
            else:
                yield f"{key.task}/{index}", key.model_dump()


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
