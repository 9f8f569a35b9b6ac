"""Progress within one work item."""

import time
from collections.abc import Iterable, Iterator
from typing import TypeVar

from jobs.queue.claims import Claim

_REPORT_SECONDS = 1.0

Item = TypeVar("Item")


class Progress:
    def __init__(self, claim: Claim) -> None:
        self._claim, self._share, self._due = claim, 0.0, 0.0

    def counting(self, items: Iterable[Item], total: int) -> Iterator[Item]:
        """Yields the items, and moves the run's progress bar by 1 / `total` after each."""
        for item in items:
            yield item
            self._share += 1 / max(total, 1)
            if time.monotonic() >= self._due:
                self._due = time.monotonic() + _REPORT_SECONDS
                self._claim.update_run(progress=min(self._share, 1))
