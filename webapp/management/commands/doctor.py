from typing import Any

from django.core.management import BaseCommand, CommandError

from jobs.errors import Unhealthy
from jobs.site.doctor import CHECKS

_NEXT_LINE = "\n" + " " * 17


class Command(BaseCommand):
    help = "Checks rendering, GPU, broker, database, storage, plug-ins and recipes, and says how to fix each."
    requires_system_checks = ()

    def handle(self, *args: Any, **options: Any) -> None:
        failed = []
        for name, check in CHECKS.items():
            try:
                self.stdout.write(f"ok    {name:<10} {check()}".replace("\n", _NEXT_LINE))
            except Unhealthy as problem:
                failed.append(name)
                self.stdout.write(f"FAIL  {name:<10} {problem}".replace("\n", _NEXT_LINE))
        if failed:
            raise CommandError(f"These checks failed: {', '.join(failed)}.")
