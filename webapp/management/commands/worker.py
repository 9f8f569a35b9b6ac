from typing import Any

from django.core.management import BaseCommand, CommandParser

from jobs.worker.slots import SAVE_SECONDS
from jobs.worker.terms import Terms
from webapp.management.arguments import add_slots, seconds, worker_name


class Command(BaseCommand):
    help = "Starts a worker. It needs the same database, storage and broker as the web process."
    requires_system_checks = ()

    def add_arguments(self, parser: CommandParser) -> None:
        add_slots(parser)
        parser.add_argument("--name", type=worker_name, help="unique among the workers; the default is HOST:PID")
        parser.add_argument("--idle-seconds", type=seconds, help="leave after this long without work")
        parser.add_argument(
            "--save-seconds", type=seconds, default=SAVE_SECONDS, help="how long a training has to save at a shutdown"
        )

    def handle(self, *args: Any, **options: Any) -> None:
        from jobs.worker.worker import run_worker  # importing it fixes the broker, which `up` has yet to start

        terms = Terms(idle_seconds=options["idle_seconds"], save_seconds=options["save_seconds"])
        run_worker(options["slots"], options["name"], terms)
