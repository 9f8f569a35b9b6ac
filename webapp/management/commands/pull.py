import tempfile
from pathlib import Path
from typing import Any

from django.conf import settings
from django.core.management import BaseCommand, CommandError, CommandParser

from jobs.push import pulling
from jobs.site import home
from rollyard.dashboard import dashboard
from rollyard.errors import RollyardError


class Command(BaseCommand):
    help = "Copies checkpoints and benchmarks from the dashboard at ROLLYARD_URL into this home, to evaluate them here."
    requires_system_checks = ()

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument("checkpoints", nargs="*", metavar="CHECKPOINT", help="a residual head brings its base")
        parser.add_argument("--benchmark", action="append", default=[], metavar="NAME", help="may be repeated")
        by_folder = parser.add_mutually_exclusive_group()
        by_folder.add_argument("--to", type=Path, metavar="FOLDER", help="only download them, and use no home")
        by_folder.add_argument("--from", type=Path, metavar="FOLDER", help="take all that --to left there")

    def handle(self, *args: Any, **options: Any) -> None:
        wanted = options["checkpoints"], options["benchmark"]
        if any(wanted) == bool(options["from"]):
            raise CommandError("Give either the names of checkpoints and benchmarks, or --from.", returncode=2)
        try:
            if options["to"]:
                pulling.download(dashboard(), *wanted, options["to"])
                return
            home.prepare()
            (scratch := settings.ROLLYARD_HOME / "scratch").mkdir(exist_ok=True)
            with tempfile.TemporaryDirectory(dir=scratch, prefix="pull-") as folder:
                if any(wanted):
                    pulling.download(dashboard(), *wanted, Path(folder))
                for name, is_new in pulling.install(options["from"] or Path(folder)):
                    self.stdout.write(f"Copied {name} into this home." if is_new else f"This home already has {name}.")
        except (RollyardError, OSError) as error:
            raise CommandError(str(error)) from error
