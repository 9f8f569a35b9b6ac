from typing import Any

from django.core.management import BaseCommand, CommandParser

from jobs import home, tidying


class Command(BaseCommand):
    help = (
        "Finishes interrupted deletions, and sets aside the stored files that no record refers to. "
        "Workers do this every hour."
    )
    requires_system_checks = ()

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument(
            "--adopt", action="store_true", help="use this storage although it does not match the database"
        )

    def handle(self, *args: Any, **options: Any) -> None:
        adopted = home.prepare(adopt=options["adopt"])
        tidied = tidying.tidy()
        for verb, paths in (
            ("Deleted", tidied.deleted),
            ("Set aside", [*adopted, *tidied.set_aside]),
            ("Brought back", tidied.brought_back),
        ):
            for path in paths:
                self.stdout.write(f"{verb} {path}")
