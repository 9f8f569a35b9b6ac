from typing import Any

from django.conf import settings
from django.core.management import CommandError, CommandParser

from jobs.models import Run
from jobs.queue import lifecycle
from webapp.management.following import FollowingCommand


class Command(FollowingCommand):
    help = "Takes a run up where it stopped, or runs its errors again, and prints it as JSON. Exits with 1 if it fails."

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument("run", type=int, metavar="RUN")
        super().add_arguments(parser)

    def handle(self, *args: Any, **options: Any) -> None:
        if (run := Run.objects.filter(pk=options["run"]).first()) is None:
            raise CommandError(f"There is no run {options['run']} in {settings.ROLLYARD_HOME}.", returncode=2)
        lifecycle.retry(run, inline=options["inline"])
        run.refresh_from_db()
        self.follow(run, [run], wait=options["wait"], inline=options["inline"])
