from typing import Any

from django.core.management import BaseCommand, CommandParser

from webapp.access import member_named
from webapp.models import ApiToken, Role, Scope
from webapp.people import require_active


class Command(BaseCommand):
    help = "Prints a new API token, creating the member if needed."
    requires_system_checks = ()

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument("user")
        parser.add_argument("--role", choices=Role.values, help="gives the user this role")
        parser.add_argument("--scopes", help=f"limits the token to some of {','.join(Scope.values)}")

    def handle(self, *args: Any, **options: Any) -> None:
        scopes = None if options["scopes"] is None else Scope.checked(options["scopes"].replace(",", " ").split())
        user = require_active(member_named(options["user"], options["role"]))
        self.stdout.write(ApiToken.issue(user, scopes=scopes))
