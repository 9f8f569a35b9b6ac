from typing import Any

from django.core.management import BaseCommand, CommandError

from jobs.errors import Unhealthy
from jobs.site.doctor import CHECKS
from jobs.slurm import config

_NEXT_LINE = "\n" + " " * 17


class Command(BaseCommand):
    help = "Checks rendering, GPU, broker, database, storage, plug-ins, recipes and slurm.toml, and says what to fix."
    requires_system_checks = ()

    def handle(self, *args: Any, **options: Any) -> None:
        failed = []
        on_a_cluster = {"Slurm": config.check_home} if config.home_file().exists() else {}
        for name, check in (CHECKS | on_a_cluster).items():
            try:
                self.stdout.write(f"ok    {name:<10} {check()}".replace("\n", _NEXT_LINE))
            except Unhealthy as problem:
                failed.append(name)
                self.stdout.write(f"FAIL  {name:<10} {problem}".replace("\n", _NEXT_LINE))
        if failed:
            raise CommandError(f"These checks failed: {', '.join(failed)}.")
