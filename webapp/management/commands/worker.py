from typing import Any

from django.core.management import BaseCommand, CommandParser

from jobs.worker.slots import SAVE_SECONDS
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
        parser.add_argument("--pool", type=worker_name, help="its pool on a cluster, which `rollyard slurm` gives")

    def handle(self, *args: Any, **options: Any) -> None:
        from jobs.worker.worker import run_worker  # importing it fixes the broker, which `up` has yet to start

        limits = {name: options[name] for name in ("idle_seconds", "save_seconds")}
        run_worker(options["slots"], options["name"], pool=options["pool"] or "", **limits)
