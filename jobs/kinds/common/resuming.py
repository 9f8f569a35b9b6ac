"""Lets a training save when its worker is shut down, and keeps the state from which its next attempt goes on."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from jobs.errors import ClaimLost
from jobs.models import Run, WorkItem
from jobs.processes.shutdown import DeferredSigterm
from jobs.queue import claims, gangs
from jobs.queue.claims import Claim
from jobs.storage import artifacts, storage
from policies.training import TrainingObserver, TrainingStopped

NO_POINT = (0, "")


def resume_point(run: Run) -> tuple[int, str]:
    """The step and path of the state that is kept only to resume from. A backup may lack that folder."""
    step, path = _recorded(run)
    return (step, path) if step and storage().exists(path) else NO_POINT


def replace_resume_point(claim: Claim, point: tuple[int, str]) -> None:
    with claim.writing() as run:
        artifacts.discard_paths([_recorded(run)[1]])
        gangs.note(claim, resume_point=point)
        # Only crashes with no progress between them count towards giving up.
        run.items.filter(status=WorkItem.Status.CLAIMED).update(attempts=1)


def _recorded(run: Run) -> tuple[int, str]:
    step, path = run.items.earliest("id").payload.get("resume_point", NO_POINT)
    return step, path


@dataclass
class Stoppable(TrainingObserver):
    """Run the trainer within `until_stopped`. A rank after 0 needs no more than this, since rank 0 reports."""

    claim: Claim
    _sigterm: DeferredSigterm = field(default_factory=DeferredSigterm, init=False)

    def stopping(self) -> bool:
        came = self._sigterm.came()
        if came and not self.claim.held():
            raise ClaimLost(f"{self.claim.item.key} is no longer ours, so there is nothing to save")
        return came

    def keep(self, folder: Path, step: int) -> None:
        with self.claim.storing(folder, f"-step-{step}") as (path, _):
            replace_resume_point(self.claim, (step, path))

    def kept(self) -> Path | None:
        step, path = resume_point(self.claim.item.run)
        return storage().local_path(path) if step else None

    @contextmanager
    def until_stopped(self) -> Iterator[None]:
        with self._sigterm:
            try:
                yield
            except TrainingStopped as stopped:
                if self.claim.item.payload.get("rank"):
                    gangs.wait_for_the_end(self.claim)  # or rank 0 would lose its claim while it saves
                else:
                    cause = f"A worker was shut down, so the training saved at step {stopped.step}."
                    claims.release(claims.held_by(self.claim.item.holder), cause, count_attempt=False)
