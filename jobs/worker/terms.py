"""The terms on which a worker works. A job on a cluster has its own."""

from dataclasses import dataclass

from jobs.models import Run, Worker
from jobs.worker.slots import SAVE_SECONDS


@dataclass
class Terms:
    pool: str = ""
    idle_seconds: float | None = None  # without work, after which it leaves
    save_seconds: float = SAVE_SECONDS

    def begin(self, worker: Worker) -> None:
        """Called before the worker is online. May raise Refused."""

    def take(self, run: Run) -> None:
        """Called whenever a slot takes a run."""

    def may_leave(self, worker: Worker) -> bool:
        """Asked once it has been idle for long enough."""
        return True
