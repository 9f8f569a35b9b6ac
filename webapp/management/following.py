"""What the commands that start a run do next: execute it here, or wait for it, and print it."""

import signal
import threading
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from django.core.management import BaseCommand, CommandError, CommandParser
from django.db import connection

from jobs.models import Run, SlurmPool, Worker
from jobs.processes.interpreter import handler_that_sets
from jobs.queue import claims, dispatch, lifecycle, scheduling, server_turns
from jobs.results import rounding
from jobs.slurm.config import home_has_pools
from jobs.worker.supervisor import supervise
from webapp.api.schemas import RunOut

_POLL_SECONDS = 0.3
_REPORT_SECONDS = 2.0


class FollowingCommand(BaseCommand):
    requires_system_checks = ()

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument("--wait", action="store_true", help="wait until the run has ended")
        parser.add_argument("--inline", action="store_true", help="do the work here, with no server or broker")

    def follow(self, run: Run, together: Sequence[Run], *, wait: bool, inline: bool) -> None:
        """`together` are the runs that `inline` executes in turn, including this one."""
        self._reported_at, self._last_report, self._log_cursor = 0.0, "", 0
        self._inline = inline
        if self._inline:
            self._work_here(together)
        elif not Worker.online().exists() and not SlurmPool.supply_workers():
            advice = (
                "`rollyard slurm` on the login node" if home_has_pools() else "`rollyard up`, or launch with --inline"
            )
            self._say(f"Run {run.pk} is queued, but no worker is online. Start {advice}.")
        if wait:
            try:
                while self._report(run):
                    time.sleep(_POLL_SECONDS)
            except KeyboardInterrupt:
                raise CommandError(f"Stopped waiting. Run {run.pk} goes on.", returncode=130) from None
        run = Run.objects.get(pk=run.pk)
        for line in run.spec.result_lines(run):
            self._say(line)
        self.stdout.write(RunOut.from_orm(run).model_dump_json())
        if run.status == Run.Status.FAILED:
            raise CommandError(f"Run {run.pk} failed: {run.error}")

    def _work_here(self, runs: Sequence[Run]) -> None:
        """Ctrl-C and SIGTERM cancel them."""
        stopping = threading.Event()
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, handler_that_sets(stopping))
        for current in runs:

            def tick(current: Run = current) -> None:
                if time.monotonic() - self._reported_at > _REPORT_SECONDS:
                    dispatch.hold_back([each.pk for each in runs])
                    self._report(current)

            while not stopping.is_set():
                with ThreadPoolExecutor(current.hosts) as pool:
                    other_ranks = [pool.submit(_one_rank, current, stopping) for _ in range(current.hosts - 1)]
                    supervise(current.pk, stopping=stopping, on_poll=tick)
                for rank in other_ranks:
                    rank.result()
                if not self._report(current):
                    break
                claims.release_silent()
                dispatch.hold_back([each.pk for each in runs])
                stopping.wait(_POLL_SECONDS)
            if stopping.is_set():
                lifecycle.stop(current.pk, Run.Status.CANCELLED)

    def _report(self, run: Run) -> bool:
        """Prints what is new, and returns whether the run is still active."""
        run = Run.objects.get(pk=run.pk)
        for line in run.log.filter(pk__gt=self._log_cursor).order_by("pk"):
            self._say(f"  {line.text}")
            self._log_cursor = line.pk
        waiting = "".join(f", waiting for the {output}" for output in run.waiting_for())
        if lacking := server_turns.awaited(run) if self._inline else scheduling.queued_for(run):
            waiting = f", waiting for {lacking}"
        report = f"Run {run.pk}: {run.status}, {rounding.percentage(run.progress, 0)}%{waiting}"
        if report != self._last_report:
            left = run.seconds_remaining
            self._say(report if left is None else f"{report}, about {left:.0f} s left")
        self._reported_at, self._last_report = time.monotonic(), report
        return run.active

    def _say(self, text: str) -> None:
        self.stderr.write(text, style_func=str)


def _one_rank(run: Run, stopping: threading.Event) -> None:
    try:
        supervise(run.pk, stopping=stopping)
    finally:
        connection.close()
