"""Watches over the subprocess that does a run's work: keeps its log, and ends it when the run is stopped."""

import math
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial

from django.conf import settings
from django.db.models import Q

from jobs.models import LogLine, Run, WorkItem
from jobs.processes import shutdown
from jobs.processes.interpreter import python_environment
from jobs.processes.process import Process
from jobs.processes.servers import KEEP_BUFFERS
from jobs.queue import claims, dispatch, faults, gangs, lifecycle, scheduling, server_turns
from jobs.storage import database, disk
from jobs.storage.database import retrying
from jobs.worker.provenance import record_code
from jobs.worker.slots import Slot, inline_slot

_POLL_SECONDS = 0.25
_GRACE_SECONDS = 2.0
# A run that has succeeded has an error only if a retry of it was stopped.
_NOT_STOPPED = Q(status__in=Run.ACTIVE) | Q(status=Run.Status.SUCCEEDED, error="")
_MAX_LINE_LENGTH, _MAX_UNSTORED_LINES = 4000, 10_000


@dataclass(frozen=True)
class _Ending:
    """How a run's process ended."""

    cause: str
    well: bool = False
    last_line: str = ""
    disk_full: bool = False


def supervise(
    run_id: int, *, stopping: threading.Event, slot: Slot | None = None, on_poll: Callable[[], None] = lambda: None
) -> bool:
    """Works on the run until nothing is left to claim, the slot is preempted, or `stopping` is set.

    Of a run with several ranks it takes one rank, for one attempt. Returns False if its process cannot start here.
    """
    disk.make_room()
    disk.restore_reserve()
    with nullcontext(slot) if slot else inline_slot(run_id) as taken:
        return _supervise(run_id, stopping, taken, on_poll)


def _supervise(run_id: int, stopping: threading.Event, slot: Slot, on_poll: Callable[[], None]) -> bool:
    false_starts = 0
    while run := _once_claimable(run_id, slot, stopping, on_poll):
        if faults.has_stopped(run, slot.holder):
            break
        if slot.worker and retrying(partial(scheduling.should_preempt, run_id, slot.worker, slot.gpu_ids)):
            break
        slot.holder = holder = claims.new_holder(slot.worker)
        try:
            rank = gangs.assemble(run, holder, stopping, on_poll) if run.hosts > 1 else None
            if run.hosts > 1 and rank is None:
                break
            ending = _watch(run_id, holder, stopping, on_poll, rank, slot)
        except BaseException:
            _release(holder, "Its supervisor was interrupted.", count_attempt=False)
            raise
        finally:
            retrying(partial(server_turns.leave, holder))
        if slot.worker and not ending.well:
            stopping.wait(shutdown.SPREAD_SECONDS)  # a signal to all processes may have reached that one first
        if stopping.is_set():
            _release(holder, "Its worker was shut down.", count_attempt=False)
        elif ending.disk_full:  # another attempt would only fill it again
            retrying(partial(_fail_if_unattended, run, ending.cause, holder))
            return False
        elif rank:
            _release(holder, ending.cause)
            break
        elif not ending.well:
            explained = f"{ending.cause} {ending.last_line}".strip()
            if not _release(holder, explained if "status" in ending.cause else ending.cause):
                false_starts += not retrying(WorkItem.objects.filter(holder=holder).exists)
            if false_starts >= claims.MAX_ATTEMPTS:
                retrying(partial(_fail_if_unattended, run, explained, holder))
                return False
    return True


def _once_claimable(run_id: int, slot: Slot, stopping: threading.Event, on_poll: Callable[[], None]) -> Run | None:
    """An inline run waits here for its turn at a policy server. A worker's slot goes on to other runs."""
    while not stopping.is_set():
        if slot.worker or not retrying(partial(dispatch.awaits_its_turn, run_id)):
            return retrying(lambda: dispatch.claimable().filter(pk=run_id).first())
        retrying(on_poll)
        stopping.wait(_POLL_SECONDS)
    return None


def _release(holder: str, cause: str, *, count_attempt: bool = True) -> int:
    return retrying(lambda: claims.release(claims.held_by(holder), cause, count_attempt=count_attempt))


def _fail_if_unattended(run: Run, cause: str, holder: str) -> None:
    """A process that holds no item dooms the run only if no other is doing the work."""
    if claims.held_by(holder).exists() or not run.items.filter(status=WorkItem.Status.CLAIMED).exists():
        lifecycle.fail(run.pk, cause)


def _watch(
    run_id: int,
    holder: str,
    stopping: threading.Event,
    on_poll: Callable[[], None],
    rank: claims.Claim | None,
    slot: Slot,
) -> _Ending:
    """Returns only when the process and all its descendants have gone, so that no work is ever done twice at once."""
    if full := disk.full_folder():
        return _Ending(disk.describe(full), disk_full=True)
    try:
        (root := settings.SCRATCH).mkdir(parents=True, exist_ok=True)
        prefix = f"{holder.rpartition('/')[2]}-"  # by which tidying finds its owner
        folder = tempfile.TemporaryDirectory(dir=root, prefix=prefix, ignore_cleanup_errors=True)
    except OSError as error:
        return _Ending(f"The worker has no room to work in: {error}.")
    command = [sys.executable, "-m", "jobs.worker.runner", str(run_id), holder, folder.name, slot.worker]
    environment = _environment() | slot.environment
    with (
        folder as scratch,
        Process(command, environment, directory=scratch, grace_seconds=_GRACE_SECONDS, scratch=scratch) as process,
    ):
        log, no_room, code_is_recorded = _Log(run_id), None, False
        deadline = math.inf
        try:
            while process.poll() is None and time.monotonic() < deadline and not no_room:
                if stopping.is_set() and deadline == math.inf:
                    process.terminate()  # a training saves first, and any other run ends at once
                    deadline = time.monotonic() + slot.save_seconds
                log.unstored += process.log.read(_POLL_SECONDS)
                if full := disk.short_of_room():
                    no_room = disk.describe(full)
                try:
                    if not code_is_recorded:
                        record_code(run_id)
                        code_is_recorded = True
                    log.store()
                    on_poll()
                    if not Run.objects.filter(_NOT_STOPPED, pk=run_id).exists():
                        break
                    if rank and not rank.held():  # it may be blocked in a collective that will never return
                        break
                except database.LOST as error:
                    no_room = disk.cause_of(error)
                    database.reconnect(error)
        finally:
            process.end()
        log.unstored += process.log.rest()
        if time.monotonic() >= deadline:
            log.unstored.append(f"It did not save within {slot.save_seconds:g} s, so it will go on from its last save.")
    last_line = process.log.last[-1] if process.log.last else ""
    if process.returncode == disk.FULL_STATUS:
        no_room = last_line
    try:
        log.store()
    except database.LOST as error:
        database.reconnect(error)
        if not no_room:  # else the cause matters more, and may be all that there is room for
            retrying(log.store)
    if no_room:
        return _Ending(no_room, disk_full=True)
    return _Ending(f"The run's process {process.ending}.", process.returncode == 0, last_line)


def _environment() -> dict[str, str]:
    return {
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",  # several runs may share one GPU
        "JAX_COMPILATION_CACHE_DIR": str(settings.ROLLYARD_HOME / "cache" / "jax"),
        "OMP_WAIT_POLICY": "PASSIVE",  # torch's idle threads would spin, and starve the other slots
        "PYTHONUNBUFFERED": "1",
        **KEEP_BUFFERS,
        **python_environment(),
    }


class _Log:
    """Keeps the latest lines for as long as the database is away."""

    def __init__(self, run_id: int) -> None:
        self._run_id, self.unstored = run_id, list[str]()

    def store(self) -> None:
        try:
            if self.unstored and Run.objects.filter(pk=self._run_id).exists():
                LogLine.objects.bulk_create(
                    LogLine(run_id=self._run_id, text=text[:_MAX_LINE_LENGTH]) for text in self.unstored
                )
            self.unstored = []
        finally:
            del self.unstored[:-_MAX_UNSTORED_LINES]
