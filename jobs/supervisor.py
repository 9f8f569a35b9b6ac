"""Watches over the subprocess that does a run's work: keeps its log, and ends it when the run is stopped."""

import contextlib
import os
import select
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import uuid
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import IO, cast

import psutil
from django.conf import settings

from jobs import claims, database, dispatch, gangs, lifecycle, scheduling
from jobs.database import patiently
from jobs.models import LogLine, Run, WorkItem
from jobs.rollout.servers import KEEP_BUFFERS
from jobs.services import python_environment

_POLL_SECONDS = 0.25
_GRACE_SECONDS = 2.0
_MAX_LINE_BYTES, _MAX_UNSTORED_LINES = 4000, 10_000


@dataclass(frozen=True)
class Slot:
    """A place on a worker. An inline run has the one with no name."""

    worker: str = ""
    environment: Mapping[str, str] = field(default_factory=dict)


def supervise(
    run_id: int, *, stopping: threading.Event, slot: Slot | None = None, on_poll: Callable[[], None] = lambda: None
) -> bool:
    """Works on the run until nothing is left to claim, the slot must make way, or `stopping` is set.

    Of a run with several ranks it takes one rank, for one attempt. Returns False if its process cannot start here.
    """
    slot, false_starts = slot or Slot(), 0
    while not stopping.is_set() and (run := patiently(lambda: dispatch.claimable().filter(pk=run_id).first())):
        if slot.worker and patiently(partial(scheduling.should_make_way, run_id, slot.worker)):
            break
        holder = f"{socket.gethostname()}/{uuid.uuid4().hex[:8]}"
        try:
            rank = gangs.assemble(run, holder, stopping, on_poll) if run.hosts > 1 else None
            if run.hosts > 1 and rank is None:
                break
            well, cause, last_line = _watch(run_id, holder, stopping, on_poll, rank, slot)
        except BaseException:
            _release(holder, "Its supervisor was interrupted.", count_attempt=False)
            raise
        if stopping.is_set():
            _release(holder, "Its worker was shut down.", count_attempt=False)
        elif rank:
            _release(holder, cause)
            break
        elif not well and not _release(holder, f"{cause} {last_line}".strip() if "status" in cause else cause):
            false_starts += not patiently(WorkItem.objects.filter(holder=holder).exists)
            if false_starts >= claims.MAX_ATTEMPTS:
                patiently(partial(_fail_if_unattended, run, f"{cause} {last_line}"))
                return False
    return True


def _release(holder: str, cause: str, *, count_attempt: bool = True) -> int:
    return patiently(lambda: claims.release(claims.held_by(holder), cause, count_attempt=count_attempt))


def _fail_if_unattended(run: Run, cause: str) -> None:
    """A process that cannot start dooms the run only if no other is doing the work."""
    if not run.items.filter(status=WorkItem.Status.CLAIMED).exists():
        lifecycle.fail(run.pk, cause)


def _watch(
    run_id: int,
    holder: str,
    stopping: threading.Event,
    on_poll: Callable[[], None],
    rank: claims.Claim | None,
    slot: Slot,
) -> tuple[bool, str, str]:
    """Whether the process ended well, how it ended, and its last line of output."""
    try:
        (root := settings.ROLLYARD_HOME / "scratch").mkdir(exist_ok=True)
        folder = tempfile.TemporaryDirectory(
            dir=root, prefix=f"{holder.rpartition('/')[2]}-", ignore_cleanup_errors=True
        )
    except OSError as error:
        return False, f"The worker has no room to work in: {error}.", ""
    with (
        folder as scratch,
        subprocess.Popen(
            [sys.executable, "-m", "jobs.runner", str(run_id), holder, scratch, slot.worker],
            stdin=subprocess.PIPE,  # never written to: its closing tells the child that we are gone
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            cwd=scratch,
            env=_environment() | dict(slot.environment),
            start_new_session=True,
        ) as process,
    ):
        log = _LogReader(run_id, cast(IO[bytes], process.stdout))
        try:
            while process.poll() is None and not stopping.is_set():
                log.read(_POLL_SECONDS)
                try:
                    log.store()
                    on_poll()
                    if not Run.objects.filter(pk=run_id, status__in=[*Run.ACTIVE, Run.Status.SUCCEEDED]).exists():
                        break
                    if rank and not rank.held():  # it may be blocked in a collective that will never return
                        break
                except database.LOST as error:
                    database.reconnect(error)
        finally:
            _end_process_tree(process)
        while log.read(0):
            pass
        patiently(log.store)
    status = process.returncode
    how = f"was killed by {signal.Signals(-status).name}" if status < 0 else f"exited with status {status}"
    return status == 0, f"The run's process {how}.", log.last_line


def _environment() -> dict[str, str]:
    return {
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",  # several runs may share one card
        "JAX_COMPILATION_CACHE_DIR": str(settings.ROLLYARD_HOME / "cache" / "jax"),
        "OMP_WAIT_POLICY": "PASSIVE",  # torch's idle threads would spin, and starve the other slots
        "PYTHONUNBUFFERED": "1",
        **KEEP_BUFFERS,
        **python_environment(),
    }


def _end_process_tree(process: subprocess.Popen[bytes]) -> None:
    """TERM, then KILL. The group holds the servers that it started; launchers such as torchrun leave the group."""
    descendants: list[psutil.Process] = []
    with contextlib.suppress(psutil.NoSuchProcess):
        descendants = psutil.Process(process.pid).children(recursive=True) if process.poll() is None else []
    with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
        os.killpg(process.pid, signal.SIGTERM)
        process.wait(_GRACE_SECONDS)
    with contextlib.suppress(ProcessLookupError, PermissionError):  # macOS says EPERM for a group of zombies
        os.killpg(process.pid, signal.SIGKILL)
    for each in descendants:
        with contextlib.suppress(psutil.NoSuchProcess):
            each.kill()
    process.wait()


class _LogReader:
    def __init__(self, run_id: int, pipe: IO[bytes]) -> None:
        self._run_id, self._pipe = run_id, pipe
        self._unfinished = b""
        self._unstored: list[str] = []
        self.last_line = ""

    def read(self, timeout: float) -> bool:
        """Returns whether there was anything to read."""
        if not select.select([self._pipe], [], [], timeout)[0]:
            return False
        data = os.read(self._pipe.fileno(), 65536)
        *lines, self._unfinished = (self._unfinished + (data or b"\n")).split(b"\n")
        self._unfinished = self._unfinished[:_MAX_LINE_BYTES]
        texts = [line[:_MAX_LINE_BYTES].decode(errors="replace").replace("\0", "").rstrip() for line in lines]
        if texts := [text for text in texts if text]:
            self._unstored, self.last_line = [*self._unstored[-_MAX_UNSTORED_LINES:], *texts], texts[-1]
        return bool(data)

    def store(self) -> None:
        if self._unstored and Run.objects.filter(pk=self._run_id).exists():
            LogLine.objects.bulk_create(LogLine(run_id=self._run_id, text=text) for text in self._unstored)
        self._unstored = []
