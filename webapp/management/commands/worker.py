from typing import Any

from django.core.management import BaseCommand, CommandParser

from webapp.management.arguments import add_slots, worker_name


class Command(BaseCommand):
    help = "Starts a worker. It needs the same database, storage and broker as the web process."
    requires_system_checks = ()

    def add_arguments(self, parser: CommandParser) -> None:
        add_slots(parser)
        parser.add_argument("--name", type=worker_name, help="unique among the workers; the default is HOST:PID")

    def handle(self, *args: Any, **options: Any) -> None:
        from jobs.worker.worker import run_worker  # importing it fixes the broker, which `up` has yet to start

        run_worker(options["slots"], options["name"])
