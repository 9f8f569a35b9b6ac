from typing import Any

from django.conf import settings
from django.core.management import BaseCommand, CommandParser

from rollyard.policy.websocket_server import LOOPBACK
from webapp.access import member_named, sign_in_path
from webapp.management.arguments import port
from webapp.models import Role
from webapp.people import require_active


class Command(BaseCommand):
    help = "Prints a sign-in link that works once, within a day. Creates the member if needed."

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument("user", nargs="?", default="admin")
        parser.add_argument("--role", choices=Role.values, help="gives the user this role")
        parser.add_argument("--port", type=port, default=8000, help="the port that `rollyard up` listens on")

    def handle(self, *args: Any, **options: Any) -> None:
        site = settings.PUBLIC_URL or f"http://{LOOPBACK}:{options['port']}"
        self.stdout.write(site + sign_in_path(require_active(member_named(options["user"], options["role"]))))
