import signal
import threading
import time
from typing import Any

from django.conf import settings
from django.core.management import BaseCommand, CommandError, CommandParser

from jobs.kinds.logged import silence
from jobs.storage import storage
from rollyard.api_keys import is_loopback
from webapp.management.arguments import add_address
from webapp.serving import web_server

_TRIM_SECONDS = 600


class Command(BaseCommand):
    help = "Starts the web process alone, for a deployment with workers on other hosts."

    def add_arguments(self, parser: CommandParser) -> None:
        add_address(parser, 8000, "ROLLYARD_URL")

    def handle(self, *args: Any, **options: Any) -> None:
        if not is_loopback(options["host"]) and not settings.PUBLIC_URL:
            raise CommandError("Set ROLLYARD_URL to the address that people will open.", returncode=2)
        server = web_server(options["host"], options["port"])
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        threading.Thread(target=_trim_copies, daemon=True).start()
        silence.watch_in_background()
        self.stdout.write(f"http://{server.effective_host}:{server.effective_port}")
        self.stdout.flush()
        server.run()


def _trim_copies() -> None:
    while True:
        time.sleep(_TRIM_SECONDS)
        storage().trim_copies()
