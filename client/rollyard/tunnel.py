"""Lets workers reach a policy or an environment in this process, through connections that this process opens.

One websocket to the dashboard stays open, and brings a ticket whenever a worker wants to connect. Dialling that ticket
gives a second websocket, whose other end is the worker. docs/protocols.md has the details.
"""

import logging
import os
import queue
import ssl
import threading
import time
from collections.abc import Callable
from contextlib import closing, suppress
from typing import Any

from requests.certs import where as usual_certificates
from websockets.exceptions import InvalidStatus, WebSocketException
from websockets.sync.client import ClientConnection, connect

from rollyard.console import say
from rollyard.dashboard import Dashboard
from rollyard.errors import RollyardError

KEY_HEADER = "Rollyard-Tunnel-Key"
MAX_MESSAGE_BYTES = 256 * 2**20
_PROXY_ADVICE = "If a proxy stands in front of the dashboard, it must pass websockets on."

# The websockets library logs a traceback for each connection that a dead link ends. The tunnel says it in one line.
_socket_logger = logging.getLogger(f"{__name__}.sockets")
_socket_logger.addHandler(logging.NullHandler())


class Tunnel:
    def __init__(self, site: Dashboard, grant: dict[str, Any], handle: Callable[[ClientConnection], None]) -> None:
        """`grant` is what the API answered. `handle` serves one worker's connection until that closes."""
        self._site, self._grant, self._handle = site, grant, handle
        self._tickets: queue.SimpleQueue[str | None] = queue.SimpleQueue()
        self._open: set[ClientConnection] = set()
        self._failure: BaseException | None = None
        self.stopped, self.connected = threading.Event(), threading.Event()

    def serve(self) -> None:
        """Returns after `stop`, and raises RollyardError if the dashboard refuses the tunnel.

        The calling thread serves too, and serves alone if there is one connection. So the user's code finds what
        belongs to that thread, such as a GL context, `torch.no_grad` or the current GPU.
        """
        self.start_thread(self._listen)
        others = [self.start_thread(self._serve_tickets) for _ in range(self._grant["connections"] - 1)]
        try:
            self._serve_tickets()
        finally:
            self.stop()
        for thread in others:
            thread.join()
        if self._failure is not None:
            raise self._failure

    def stop(self) -> None:
        self.stopped.set()
        for _ in range(self._grant["connections"]):
            self._tickets.put(None)
        self._hang_up()

    def start_thread(self, work: Callable[[], object]) -> threading.Thread:
        """Its end stops the tunnel, and `serve` raises whatever it raised."""

        def work_then_stop() -> None:
            try:
                work()
            except BaseException as error:  # noqa: BLE001 (`serve` raises it)
                self._failure = self._failure or error
            self.stop()

        (thread := threading.Thread(target=work_then_stop, daemon=True)).start()
        return thread

    def _listen(self) -> None:
        pause = 0.0
        while not self.stopped.wait(pause):
            began = time.monotonic()
            try:
                with self._dial("control") as control:
                    self._open.add(control)
                    self.connected.set()
                    if pause:
                        say("Connected again.")
                    pause = 0.0
                    while not self.stopped.is_set():
                        self._tickets.put(str(control.recv()))
            except (OSError, WebSocketException) as error:
                if isinstance(error, InvalidStatus) and (status := error.response.status_code) < 500:
                    cause = bytes(error.response.body or b"").decode(errors="replace").strip()
                    cause = cause if status in (401, 410) else f"It answered {status}. {_PROXY_ADVICE}"
                    raise RollyardError(f"{self._site.url} refused the connection. {cause}", status) from None
                if not pause and not self.stopped.is_set():
                    say(f"No connection to {self._site.url} ({error}). Trying again.")
            self._hang_up()  # the workers have been told, and start their episodes again
            pause = min(2 * pause or 0.1, 3.0) if time.monotonic() - began < 3 else 0.1

    def _serve_tickets(self) -> None:
        while (ticket := self._tickets.get()) is not None and not self.stopped.is_set():
            try:
                connection = self._dial(f"tickets/{ticket}")
            except (OSError, WebSocketException):
                continue  # the worker has stopped waiting, or will. It asks for another ticket
            # Its own `with` would report Ctrl-C as a fault of the policy. After a loss, the worker dials again.
            with closing(connection), suppress(WebSocketException):
                self._open.add(connection)
                try:
                    if not self.stopped.is_set():
                        self._handle(connection)
                finally:
                    self._open.discard(connection)

    def _hang_up(self) -> None:
        for connection in self._open.copy():
            self._open.discard(connection)
            connection.close()

    def _dial(self, path: str) -> ClientConnection:
        site, silence = self._site, self._grant["silent_seconds"]
        certificates = os.environ.get("REQUESTS_CA_BUNDLE") or os.environ.get("CURL_CA_BUNDLE") or usual_certificates()
        return connect(
            f"ws{site.url.removeprefix('http')}/api/v1/tunnels/{self._grant['id']}/{path}",
            additional_headers={"Authorization": site.authorization, KEY_HEADER: self._grant["key"]},
            ssl=ssl.create_default_context(cafile=certificates) if site.url.startswith("https") else None,
            proxy=None if site.is_local else True,
            compression=None,
            max_size=MAX_MESSAGE_BYTES,
            ping_interval=silence / 6,
            ping_timeout=silence,
            close_timeout=1,
            logger=_socket_logger,
        ).__enter__()
