"""The websocket side of every policy server. Shims use it too, so it needs only numpy, msgpack and websockets."""

import logging
import secrets
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from http import HTTPStatus
from typing import Any, Protocol

from websockets.exceptions import ConnectionClosed
from websockets.frames import CloseCode
from websockets.http11 import Request, Response
from websockets.sync.server import Server, ServerConnection, serve

from rollyard import api_keys, codec
from rollyard.policy import openpi

logger = logging.getLogger(__name__)

LOOPBACK = "127.0.0.1"
MAX_REQUEST_BYTES = 64 * 2**20


class Connection(Protocol):
    """One connection, with all that must not leak into another."""

    def metadata(self) -> dict[str, Any]: ...

    def answer(self, request: dict[str, Any]) -> dict[str, Any] | None:
        """None sends nothing."""


Opener = Callable[[], AbstractContextManager[Connection]]


def listen(open_conversation: Opener, host: str, port: int, api_key: str | None = None) -> Server:
    """Call `serve_forever` on the result."""

    def admit(connection: ServerConnection, request: Request) -> Response | None:
        if request.path == "/healthz":
            return connection.respond(HTTPStatus.OK, "OK\n")
        if not api_keys.has_key("".join(request.headers.get_all(api_keys.HEADER)), api_key):
            return connection.respond(HTTPStatus.UNAUTHORIZED, f"{api_keys.ADVICE}\n")
        return None

    return serve(
        lambda connection: _talk(connection, open_conversation),
        host,
        port,
        process_request=admit,
        max_size=MAX_REQUEST_BYTES,
        compression=None,
        ping_interval=None,
    )


def announce_and_serve(server: Server) -> None:
    """Prints the address, and serves until interrupted."""
    with server:
        host, port = server.socket.getsockname()[:2]
        print(f"ws://{host}:{port}", flush=True)
        try:
            server.serve_forever()
        except KeyboardInterrupt:
            logger.info("Stopped")


def noise_key(request: dict[str, Any]) -> int:
    """The client's, or a fresh one."""
    return (request.get(openpi.ROLLYARD) or {}).get(openpi.NOISE_KEY, secrets.randbits(63))


def timing(began: float) -> dict[str, float]:
    return {openpi.INFER_MS: (time.perf_counter() - began) * 1000}


def _talk(connection: ServerConnection, open_conversation: Opener) -> None:
    try:
        try:
            with open_conversation() as conversation:
                _answer_all(connection, conversation)
        except ConnectionClosed:
            raise
        except Exception as error:  # OpenPI's way: the cause as text, then close 1011
            logger.exception("A request to the policy failed")
            connection.send(f"{type(error).__name__}: {error}")
            connection.close(CloseCode.INTERNAL_ERROR, "See the previous frame.")
    except ConnectionClosed as error:
        logger.info("A client left without closing: %s", error)


def _answer_all(connection: ServerConnection, conversation: Connection) -> None:
    connection.send(codec.encode(conversation.metadata()))
    for frame in connection:
        began = time.perf_counter()
        if (reply := conversation.answer(codec.decode(frame))) is not None:
            connection.send(codec.encode({**reply, openpi.SERVER_TIMING: timing(began)}))
