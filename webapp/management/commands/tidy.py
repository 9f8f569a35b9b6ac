from typing import Any

from django.core.management import BaseCommand, CommandParser

from jobs.site import home
from jobs.storage import tidying


class Command(BaseCommand):
    help = (
        "Finishes interrupted deletions, sets aside the stored files that no record refers to, and lists those that "
        "are missing. Workers do this every hour."
    )
    requires_system_checks = ()

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument(
            "--adopt", action="store_true", help="use this storage although it does not match the database"
        )

    def handle(self, *args: Any, **options: Any) -> None:
        opened = home.prepare(adopt=options["adopt"])
        tidied = tidying.tidy()
        for verb, paths in (
            ("Deleted", tidied.deleted),
            ("Set aside", [*opened.set_aside, *tidied.set_aside]),
            ("Brought back", [*opened.brought_back, *tidied.brought_back]),
            ("Missing", tidied.missing),
        ):
            for path in paths:
                self.stdout.write(f"{verb} {path}")
