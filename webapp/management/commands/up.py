import signal
import sys
import threading
from contextlib import ExitStack
from typing import Any

from django.conf import settings
from django.core.management import BaseCommand, CommandError, CommandParser
from filelock import FileLock, Timeout

from jobs.kinds.logged import silence
from jobs.launch.demo import queue_demo
from jobs.processes.interpreter import handler_that_sets, python_environment
from jobs.site.services import ServiceFailed, local_broker, service
from rollyard.policy.websocket_server import LOOPBACK
from webapp.access import member_named, sign_in_path
from webapp.management.arguments import add_slots, port
from webapp.serving import web_server


class Command(BaseCommand):
    help = "Starts web, broker and workers on loopback, and prints a sign-in link. Ctrl-C stops them all."

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument("--demo", action="store_true", help="queue the demo, unless this home already has it")
        parser.add_argument("--port", type=port, default=8000, help="0 picks a free port")
        add_slots(parser)

    def handle(self, *args: Any, **options: Any) -> None:
        stopping = threading.Event()
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, handler_that_sets(stopping))
        try:
            with FileLock(settings.ROLLYARD_HOME / "up.lock", timeout=0), ExitStack() as services:
                self._serve(services, stopping, options)
        except Timeout as error:
            raise CommandError(f"Rollyard is already running on {settings.ROLLYARD_HOME}.") from error
        except ServiceFailed as error:
            raise CommandError(str(error)) from error

    def _serve(self, services: ExitStack, stopping: threading.Event, options: dict[str, Any]) -> None:
        web = web_server(LOOPBACK, options["port"])
        local = f"http://{LOOPBACK}:{web.effective_port}"
        broker, broker_process = services.enter_context(local_broker())
        command = [sys.executable, "-m", "webapp.cli", "worker", "--slots", str(options["slots"])]
        worker = services.enter_context(service(command, python_environment() | {"ROLLYARD_INTERNAL_URL": local}))
        children = {"worker": worker, "broker": broker_process}
        threading.Thread(target=web.run, daemon=True).start()
        silence.watch_in_background()

        admin = member_named("admin")
        self._say(f"Rollyard is up, with {options['slots']} worker slots and {broker}.")
        self._say(f"Its records and files are in {settings.ROLLYARD_HOME}.")
        if options["demo"]:
            self._say("The demo is queued." if queue_demo(admin) else "This home already has the demo.")
        self._say(f"\n  Sign in: {settings.PUBLIC_URL or local}{sign_in_path(admin)}\n\nCtrl-C stops everything.")
        while not stopping.wait(0.5):
            for name, child in children.items():
                if child is not None and child.poll() is not None:
                    raise CommandError(f"The {name} {child.ending}.")
        self._say("\nStopping. Unfinished runs go on at the next start.")

    def _say(self, text: str) -> None:
        self.stdout.write(text)
        self.stdout.flush()
