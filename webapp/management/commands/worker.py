import os
from typing import Any

from django.core.management import BaseCommand, CommandParser

from webapp.management.arguments import slot_count, worker_name


def default_slots() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(max(cores, 2), 8)  # at least two, so that an evaluation can run beside a training


class Command(BaseCommand):
    help = "Starts a worker. It needs the same database, storage and broker as the web process."
    requires_system_checks = ()

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument(
            "--slots", type=slot_count, default=default_slots(), help="how many runs to work on at once"
        )
        parser.add_argument("--name", type=worker_name, help="unique among the workers; the default is HOST:PID")

    def handle(self, *args: Any, **options: Any) -> None:
        from jobs.worker.worker import run_worker  # importing it fixes the broker, which `up` has yet to start

        run_worker(options["slots"], options["name"])
