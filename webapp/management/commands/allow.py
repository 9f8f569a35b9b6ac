from typing import Any

from django.core.management import BaseCommand, CommandParser

from jobs.launch import allowlist
from jobs.models import AllowlistEntry


class Command(BaseCommand):
    help = "Lets members use a server path, a host or a model. The Access page lists and removes them."
    requires_system_checks = ()

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument("kind", choices=AllowlistEntry.Kind.values)
        parser.add_argument("pattern", help="such as /data/robots, gpu-*:8000 or HuggingFaceTB/*")

    def handle(self, *args: Any, **options: Any) -> None:
        allowlist.allow(options["kind"], options["pattern"])
