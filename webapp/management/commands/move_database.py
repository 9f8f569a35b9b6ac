import os
from typing import Any

from django.conf import settings
from django.core.management import BaseCommand, CommandError, CommandParser

from jobs.site import moving


class Command(BaseCommand):
    help = "Moves this home's records from SQLite to a local disk or to PostgreSQL. Stop Rollyard first."
    requires_system_checks = ()

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument(
            "target", help="a new file on a local disk, or postgres://user@host/name of an empty database"
        )

    def handle(self, *args: Any, **options: Any) -> None:
        try:
            count = moving.move(options["target"])
        except OSError as error:
            raise CommandError(f"The move was cut short: {error}. Mend that, and run it again.") from error
        self.stdout.write(f"Moved {count:,} records, and checked them. {settings.DATABASE_FILE} says where they are.")
        if os.environ.get("DATABASE_URL"):
            self.stdout.write("Unset DATABASE_URL, which names the old file.")
