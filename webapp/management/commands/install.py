import logging
from typing import Any

from django.core.management import BaseCommand, CommandParser

from jobs.catalog import installations, virtualenvs


class Command(BaseCommand):
    help = "Builds a simulator's virtualenv on this host, and fetches its assets."
    requires_system_checks = ()

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument("simulator")

    def handle(self, *args: Any, **options: Any) -> None:
        virtualenvs.logger.addHandler(logging.StreamHandler())
        virtualenvs.logger.setLevel(logging.INFO)
        virtualenvs.logger.propagate = False
        installations.of(options["simulator"]).ensure()
        self.stdout.write(f"{options['simulator']} is ready.")
