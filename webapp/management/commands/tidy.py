from typing import Any

from django.core.management import BaseCommand

from jobs import orphans


class Command(BaseCommand):
    help = "Deletes the stored files that no record refers to, and lists them. Workers do this every hour."
    requires_system_checks = ()

    def handle(self, *args: Any, **options: Any) -> None:
        for path in orphans.collect():
            self.stdout.write(path)
