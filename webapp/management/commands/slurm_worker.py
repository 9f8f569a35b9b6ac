from typing import Any

from django.core.management import BaseCommand, CommandParser

from jobs.slurm.job import work_as


class Command(BaseCommand):
    help = "The worker within a job that `rollyard slurm` has submitted."
    requires_system_checks = ()

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument("job", help="the job's name")

    def handle(self, *args: Any, **options: Any) -> None:
        work_as(options["job"])
