from typing import Any

from django.core.management import BaseCommand, CommandError

from jobs.site.doctor import CHECKS, Unhealthy


class Command(BaseCommand):
    help = "Checks rendering, GPU, broker, database, storage, plug-ins and recipes, and says how to fix each."
    requires_system_checks = ()

    def handle(self, *args: Any, **options: Any) -> None:
        failed = []
        for name, check in CHECKS.items():
            try:
                self.stdout.write(f"ok    {name:<10} {check()}")
            except Unhealthy as problem:
                failed.append(name)
                self.stdout.write(f"FAIL  {name:<10} {problem}".replace("\n", "\n" + " " * 17))
        if failed:
            raise CommandError(f"These checks failed: {', '.join(failed)}.")
