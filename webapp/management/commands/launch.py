import json
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from django.core.management import CommandError, CommandParser
from django.db import connection

from jobs.catalog.own_code import own_code
from jobs.errors import BadParameters
from jobs.kind import run_kinds
from jobs.launch import launching
from jobs.models import Run, SlurmPool, Worker
from jobs.processes.interpreter import handler_that_sets
from jobs.queue import claims, dispatch, lifecycle, scheduling, server_turns
from jobs.results import rounding
from jobs.worker.supervisor import supervise
from webapp.api.schemas import RunOut
from webapp.management.arguments import KeyValueCommand, naming_invisible, read_pairs, read_params

_POLL_SECONDS = 0.3
_REPORT_SECONDS = 2.0


class Command(KeyValueCommand):
    help = "Starts a run and prints it as JSON. Exits with 0 unless it failed (1) or the parameters are bad (2)."
    subject = "kind"

    def keys_help(self) -> str:
        return _kinds_help()

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument("--wait", action="store_true", help="wait until the run has ended")
        parser.add_argument("--inline", action="store_true", help="do the work here, with no server or broker")

    def handle(self, *args: Any, **options: Any) -> None:
        try:
            values = (read_params(options["file"]) if options["file"] else {}) | read_pairs(options["settings_given"])
            client = None if options["inline"] else own_code()  # an inline run records this command as Rollyard's
            with naming_invisible(values):
                run = launching.launch(options["kind"], values, inline=options["inline"], provenance=client)
        except BadParameters as error:
            raise CommandError(str(error), returncode=2) from error
        self._reported_at, self._last_report, self._log_cursor = 0.0, "", 0
        self._inline = options["inline"]
        if self._inline:
            self._work_here(run)
        elif not Worker.online().exists() and not SlurmPool.supply_workers():
            self._say(f"Run {run.pk} is queued, but no worker is online. Start `rollyard up`, or launch with --inline.")
        if options["wait"]:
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

    def _work_here(self, run: Run) -> None:
        """Executes the run, then any that were launched with it. Ctrl-C cancels them."""
        runs = list(run.group.runs.order_by("pk")) if run.group else [run]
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


def _kinds_help() -> str:
    lines = []
    for name, kind in run_kinds.loaded().items():
        lines.append(f"\n{name}: {kind.description}")
        for key, field in kind.params.model_fields.items():
            default = "required" if field.is_required() else json.dumps(field.default)
            lines.append(f"  {key:<20} {default:<11} {field.title}. {field.description or ''}")
    lines.append("\nEvery kind also takes priority=low|normal|high, gpus=N, gpu_memory=GB, tags=A,B and notes=TEXT.")
    lines.append("With recipe=NAME, train, register and evaluate take that recipe's parameters: see docs/recipes.md.")
    lines.append("With preset=NAME, evaluate follows a published evaluation: see docs/published.md.")
    return "\n".join(lines).replace("%", "%%")
