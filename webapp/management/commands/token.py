from typing import Any

from django.core.management import BaseCommand, CommandParser

from webapp.access import member_named
from webapp.models import ApiToken, Role
from webapp.people import require_active


class Command(BaseCommand):
    help = "Prints a new API token, creating the member if needed."
    requires_system_checks = ()

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument("user")
        parser.add_argument("--role", choices=Role.values, help="gives the user this role")

    def handle(self, *args: Any, **options: Any) -> None:
        self.stdout.write(ApiToken.issue(require_active(member_named(options["user"], options["role"]))))
