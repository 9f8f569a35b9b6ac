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
from collections.abc import Callable
from typing import IO, cast

from django.conf import settings

from jobs import claims, dispatch, gangs, lifecycle
from jobs.models import LogLine, Run, WorkItem
from jobs.services import python_environment

_POLL_SECONDS = 0.25
_GRACE_SECONDS = 2.0
_MAX_LINE_BYTES = 4000


def supervise(
    run_id: int,
    *,
    stopping: threading.Event,
    ask_for_help: bool = False,
    on_poll: Callable[[], None] = lambda: None,
) -> None:
    """Works on the run until nothing is left to claim, or until `stopping` is set.

    Of a run with several ranks it takes one rank, for one attempt.
    """
    shareable = WorkItem.objects.filter(run_id=run_id, run__hosts=1, run__serial=False)
    spare_work = shareable.filter(status=WorkItem.Status.PENDING)[1:]
    if ask_for_help and spare_work.exists() and not dispatch.should_make_way(run_id):
        dispatch.send(run_id)  # whoever takes this asks again, so the run spreads over all idle workers
    while not stopping.is_set() and (run := dispatch.claimable().filter(pk=run_id).first()):
        if ask_for_help and dispatch.should_make_way(run_id):
            return
        holder = f"{socket.gethostname()}/{uuid.uuid4().hex[:8]}"
        try:
            rank = gangs.assemble(run, holder, stopping, on_poll, ask_for_help) if run.hosts > 1 else None
            if run.hosts > 1 and rank is None:
                return
            status, last_line = _watch(run_id, holder, stopping, on_poll, rank, in_a_slot=ask_for_help)
        except BaseException:
            claims.release(claims.held_by(holder), "Its supervisor was interrupted.", count_attempt=False)
            raise
        how = f"was killed by {signal.Signals(-status).name}" if status < 0 else f"exited with status {status}"
        cause = f"The run's process {how}."
        if stopping.is_set():
            claims.release(claims.held_by(holder), "Its worker was shut down.", count_attempt=False)
        elif rank:
            rank.release(cause)
            return
        elif status != 0 and not claims.release(claims.held_by(holder), cause) and not _ever_claimed(holder):
            # It would die the same way for ever. That dooms the run only if no other process is doing the work.
            if not run.items.filter(status=WorkItem.Status.CLAIMED).exists():
                lifecycle.fail(run_id, f"{cause} {last_line}")
            return


def _ever_claimed(holder: str) -> bool:
    return WorkItem.objects.filter(holder=holder).exists()


def _watch(
    run_id: int,
    holder: str,
    stopping: threading.Event,
    on_poll: Callable[[], None],
    rank: claims.Claim | None,
    *,
    in_a_slot: bool,
) -> tuple[int, str]:
    """Returns the process's exit status and its last line of output."""
    scratch_root = settings.ROLLYARD_HOME / "scratch"
    scratch_root.mkdir(exist_ok=True)
    with (
        tempfile.TemporaryDirectory(dir=scratch_root) as scratch,
        subprocess.Popen(
            [sys.executable, "-m", "jobs.runner", str(run_id), holder, scratch, *["--in-a-slot"] * in_a_slot],
            stdin=subprocess.PIPE,  # never written to: its closing tells the child that we are gone
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            cwd=scratch,
            env=_environment(),
            start_new_session=True,
        ) as process,
    ):
        log = _LogReader(run_id, cast(IO[bytes], process.stdout))
        try:
            while process.poll() is None and not stopping.is_set():
                log.read(_POLL_SECONDS)
                on_poll()
                if not Run.objects.filter(pk=run_id, status__in=[*Run.ACTIVE, Run.Status.SUCCEEDED]).exists():
                    break
                if rank and not rank.held():  # it may be blocked in a collective that will never return
                    break
        finally:
            _end_process_group(process)
        while log.read(0):
            pass
        return process.returncode, log.last_line


def _environment() -> dict[str, str]:
    return {
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",  # several runs may share one card
        "JAX_COMPILATION_CACHE_DIR": str(settings.ROLLYARD_HOME / "cache" / "jax"),
        "OMP_WAIT_POLICY": "PASSIVE",  # torch's idle threads would spin, and starve the other slots
        "PYTHONUNBUFFERED": "1",
        **python_environment(),
    }


def _end_process_group(process: subprocess.Popen[bytes]) -> None:
    """TERM, then KILL. The group also holds the servers that the process started."""
    with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
        os.killpg(process.pid, signal.SIGTERM)
        process.wait(_GRACE_SECONDS)
    with contextlib.suppress(ProcessLookupError, PermissionError):  # macOS says EPERM for a group of zombies
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


class _LogReader:
    def __init__(self, run_id: int, pipe: IO[bytes]) -> None:
        self._run_id, self._pipe = run_id, pipe
        self._unfinished = b""
        self.last_line = ""

    def read(self, timeout: float) -> bool:
        """Stores the lines that have arrived. Returns whether there was anything to read."""
        if not select.select([self._pipe], [], [], timeout)[0]:
            return False
        data = os.read(self._pipe.fileno(), 65536)
        *lines, self._unfinished = (self._unfinished + (data or b"\n")).split(b"\n")
        self._unfinished = self._unfinished[:_MAX_LINE_BYTES]
        texts = [line[:_MAX_LINE_BYTES].decode(errors="replace").replace("\0", "").rstrip() for line in lines]
        if (texts := [text for text in texts if text]) and Run.objects.filter(pk=self._run_id).exists():
            LogLine.objects.bulk_create(LogLine(run_id=self._run_id, text=text) for text in texts)
            self.last_line = texts[-1]
        return bool(data)
