import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from django.conf import settings
from django.core.management import BaseCommand, CommandError, CommandParser

from jobs.errors import BadParameters, Refused
from jobs.models import Run
from jobs.push import identity, packing
from jobs.site import home
from rollyard import pushing
from rollyard.dashboard import dashboard, retrying
from rollyard.errors import RollyardError, Unreachable
from rollyard.pushing import Outcome

_SAID = {
    Outcome.CREATED: "is now {link}",
    Outcome.UPDATED: "has replaced the errors of {link}",
    Outcome.PRESENT: "is already {link}",
    Outcome.DELETED: "was pushed before, and has been deleted from the dashboard. --again sends it anyway.",
}


class Command(BaseCommand):
    help = "Sends this home's finished evaluations to the dashboard at ROLLYARD_URL. Exits with 1 if any is refused."
    requires_system_checks = ()

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument("runs", nargs="*", type=int, metavar="RUN", help="the default is all that have succeeded")
        by_folder = parser.add_mutually_exclusive_group()
        by_folder.add_argument("--to", type=Path, metavar="FOLDER", help="only write each run there, as one file")
        by_folder.add_argument("--from", type=Path, metavar="FOLDER", help="send what --to wrote, and use no home")
        parser.add_argument("--again", action="store_true", help="also send runs that the dashboard has deleted")

    def handle(self, *args: Any, **options: Any) -> None:
        self._again = options["again"]
        work: dict[str, Callable[[], None]]
        if folder := options["from"]:
            if options["runs"]:
                raise CommandError("Give either runs or --from.", returncode=2)
            if not (work := {str(file): partial(self._send, file) for file in sorted(folder.glob("run-*.zip"))}):
                raise CommandError(f"{folder} holds no run that `rollyard push --to` wrote.")
        else:
            home.prepare()
            action = partial(self._write, options["to"]) if options["to"] else self._push
            work = {f"Run {run.pk}": partial(action, run) for run in self._chosen(options["runs"])}
        if not options["to"]:
            self._reach()
        refused = 0
        for name, do in work.items():
            try:
                do()
            except Unreachable as error:
                raise CommandError(f"{error} Push again later: it goes on where it stopped.") from error
            except (RollyardError, Refused, BadParameters, OSError) as error:
                self.stderr.write(f"{name} was not pushed. {error}")
                refused += 1
        if refused:
            raise CommandError(f"{refused} of {len(work)} were not pushed.")

    def _reach(self) -> None:
        """It does not wait for a dashboard that has never answered, as on a node that has no route to it."""
        try:
            dashboard().get("version")
        except Unreachable as error:
            advice = "If this host has no route to it, use --to here, and --from on a host that has."
            raise CommandError(f"{error} {advice}") from error
        except RollyardError as error:
            raise CommandError(str(error)) from error

    def _chosen(self, numbers: list[int]) -> list[Run]:
        if numbers:
            found = Run.objects.in_bulk([number for number in numbers if 0 < number < 2**63])
            if unknown := set(numbers) - set(found):
                raise CommandError(f"There is no run {min(unknown)} in {settings.ROLLYARD_HOME}.", returncode=2)
            return [found[number] for number in sorted(found)]
        runs = []
        for run in Run.evaluations(perturbed_too=True).filter(archived=False, reported_by="").order_by("pk"):
            if obstacle := packing.obstacle(run):
                self.stderr.write(f"Left out: {obstacle}", style_func=str)
            else:
                runs.append(run)
        if not runs:
            raise CommandError(f"{settings.ROLLYARD_HOME} has no finished evaluation. Check ROLLYARD_HOME.")
        return runs

    def _write(self, folder: Path, run: Run) -> None:
        """Many homes can write to one folder."""
        folder.mkdir(parents=True, exist_ok=True)
        packing.pack(run, file := folder / f"run-{run.created_at:%Y%m%d-%H%M%S}-{identity.origin_of(run)[:12]}.zip")
        self.stdout.write(f"Run {run.pk} is in {file}")

    def _push(self, run: Run) -> None:
        header = packing.header_of(run).model_dump(mode="json")
        if not (answer := retrying(lambda: pushing.check(dashboard(), header, again=self._again)))["outcome"]:
            (scratch := settings.ROLLYARD_HOME / "scratch").mkdir(exist_ok=True)
            with tempfile.TemporaryDirectory(dir=scratch, prefix="push-") as folder:
                packing.pack(run, bundle := Path(folder) / "run.zip")
                answer = pushing.send(dashboard(), bundle, again=self._again)
        self._tell(f"Run {run.pk}", answer)

    def _send(self, bundle: Path) -> None:
        self._tell(bundle.name, pushing.send(dashboard(), bundle, again=self._again))

    def _tell(self, name: str, answer: dict[str, Any]) -> None:
        link = dashboard().link(f"/runs/{answer['run_id']}/")
        self.stdout.write(f"{name} {_SAID[Outcome(answer['outcome'])].format(link=link)}")
        for warning in answer["warnings"]:
            self.stderr.write(warning, style_func=str)
