"""The websocket side of every policy server. It needs only numpy, msgpack and websockets."""

import logging
import secrets
import time
from collections import deque
from collections.abc import Callable
from contextlib import AbstractContextManager
from http import HTTPStatus
from typing import Any, Protocol

from websockets.exceptions import ConnectionClosed
from websockets.frames import CloseCode
from websockets.http11 import Request, Response
from websockets.sync.connection import Connection as Socket
from websockets.sync.server import Server, ServerConnection, serve

from rollyard import api_keys, codec
from rollyard.policy import openpi

logger = logging.getLogger(__name__)

LOOPBACK = "127.0.0.1"
MAX_REQUEST_BYTES = 64 * 2**20

_logged: deque[str] = deque(maxlen=20)  # a traceback that every episode repeats is printed whole only once


class Reported(Exception):
    """Its message is all that the client is to be told."""


class Connection(Protocol):
    """The state of one client's connection, which no other client shares."""

    def metadata(self) -> dict[str, Any]: ...

    def answer(self, request: dict[str, Any]) -> dict[str, Any] | None:
        """Returns the reply, or None to send none."""


ConnectionFactory = Callable[[], AbstractContextManager[Connection]]


def listen(connect: ConnectionFactory, host: str, port: int, api_key: str | None = None) -> Server:
    """Call `serve_forever` on the result."""

    def admit(socket: ServerConnection, request: Request) -> Response | None:
        if request.path == "/healthz":
            return socket.respond(HTTPStatus.OK, "OK\n")
        if not api_keys.has_key("".join(request.headers.get_all(api_keys.HEADER)), api_key):
            return socket.respond(HTTPStatus.UNAUTHORIZED, f"{api_keys.ADVICE}\n")
        return None

    return serve(
        lambda socket: handle(socket, connect),
        host,
        port,
        process_request=admit,
        max_size=MAX_REQUEST_BYTES,
        compression=None,
        ping_interval=None,
    )


def announce(server: Server) -> None:
    host, port = server.socket.getsockname()[:2]
    print(f"ws://{host}:{port}", flush=True)


def announce_and_serve(server: Server) -> None:
    """Prints the address, and serves until interrupted."""
    with server:
        announce(server)
        try:
            server.serve_forever()
        except KeyboardInterrupt:
            logger.info("Stopped")


def noise_key(request: dict[str, Any]) -> int:
    """The client's noise key, or a random one if it sent none."""
    return options(request).get(openpi.NOISE_KEY, secrets.randbits(63))


def options(request: dict[str, Any]) -> dict[str, Any]:
    """Rollyard's additions to a request."""
    return request.get(openpi.ROLLYARD) or {}


def timing(began: float) -> dict[str, float]:
    return {openpi.INFER_MS: (time.perf_counter() - began) * 1000}


def handle(socket: Socket, connect: ConnectionFactory) -> None:
    """Serves one websocket until it closes, whichever side opened it."""
    try:
        try:
            with connect() as connection:
                _answer_all(socket, connection)
        except ConnectionClosed:
            raise
        except Exception as error:  # OpenPI's way: the cause as text, then close 1011
            cause = str(error) if isinstance(error, Reported) else f"{type(error).__name__}: {error}"
            shown = cause.strip().rpartition("\n")[2] if cause in _logged else cause
            _logged.append(cause)
            logger.error("A request to the policy failed: %s", shown, exc_info=not isinstance(error, Reported))
            socket.send(cause.encode(errors="replace").decode())
            socket.close(CloseCode.INTERNAL_ERROR, "See the previous frame.")
    except ConnectionClosed as error:
        logger.info("A client left without closing: %s", error)


def _answer_all(socket: Socket, connection: Connection) -> None:
    socket.send(codec.encode(connection.metadata()))
    for frame in socket:
        began = time.perf_counter()
        if (reply := connection.answer(codec.decode(frame))) is not None:
            socket.send(codec.encode({**reply, openpi.SERVER_TIMING: timing(began)}))
