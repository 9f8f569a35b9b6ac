"""A client's websocket to a policy server, on which everything has a deadline."""

import socket
import struct
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from websockets.exceptions import InvalidStatus, WebSocketException
from websockets.sync.client import ClientConnection, connect
from websockets.uri import parse_uri

from episodes import keyed
from episodes.codec import CodecError
from policies.base import PolicyError, PolicyUnusable

CONNECT_SECONDS = 10.0
MAX_REPLY_BYTES = 64 * 2**20
_ADVICE = "Check that it is running, that the workers can reach this address, and that the protocol is right."


class NoGreeting(PolicyUnusable):
    """Something listens at the address but stays silent: it is busy, or no policy server."""


@dataclass
class Link:
    url: str
    timeout: float = 120.0  # seconds for one reply
    api_key: str = field(default="", repr=False)
    known_alive: bool = False  # OpenPI greets nobody while it infers, so then a greeting gets as long as a reply
    _socket: ClientConnection | None = field(default=None, init=False)

    @property
    def is_open(self) -> bool:
        return self._socket is not None

    def open(self, protocol: str, read_greeting: Callable[[bytes | str], None], hello: bytes | None = None) -> None:
        """`read_greeting` raises ValueError if it is none."""
        stream = self._stream()
        patience = max(self.timeout, CONNECT_SECONDS) if self.known_alive else CONNECT_SECONDS
        try:
            # No pings: OpenPI infers on its event loop and would miss them. Replies have a deadline instead.
            self._socket = connect(
                self.url,
                sock=stream,
                additional_headers={keyed.HEADER: keyed.SCHEME + self.api_key} if self.api_key else None,
                open_timeout=patience,
                close_timeout=1,
                ping_interval=None,
                max_size=MAX_REPLY_BYTES,
                compression=None,
                proxy=None,
            ).__enter__()  # it outlives this call, and `close` ends it
            if hello is not None:
                self._socket.send(hello)
            greeting = self._socket.recv(patience)
            read_greeting(self._without_key(greeting) if isinstance(greeting, str) else greeting)
        except (OSError, ValueError, WebSocketException) as error:
            self.close()
            stream.close()
            if isinstance(error, InvalidStatus) and error.response.status_code in (401, 403):
                what = "refused the API key" if self.api_key else "wants an API key"
                raise PolicyUnusable(
                    f"The policy server at {self.url} {what}. Register it with the right one."
                ) from None
            kind = NoGreeting if isinstance(error, TimeoutError) else PolicyUnusable
            message = f"No {protocol} greeting from the policy server at {self.url}: {error}. {_ADVICE}"
            raise kind(self._without_key(message)) from None
        self.known_alive = True

    def tell(self, frame: bytes) -> None:
        try:
            self._opened().send(frame)
        except (OSError, WebSocketException) as error:
            raise self.failure(f"closed the connection: {error}") from None

    def ask(self, frame: bytes, decode: Callable[[bytes], dict[str, Any]]) -> dict[str, Any]:
        connection, deadline = self._opened(), time.monotonic() + self.timeout
        try:
            connection.send(frame)
            reply = connection.recv(max(0, deadline - time.monotonic()))
            if not isinstance(reply, str):
                return decode(reply)
            problem = f"failed: {self._without_key(reply).strip()[-2000:]}"
        except (OSError, WebSocketException) as error:
            late = isinstance(error, TimeoutError) or time.monotonic() >= deadline
            problem = f"gave no answer in {self.timeout:g} s" if late else f"closed the connection: {error}"
        except CodecError as error:
            problem = f"sent a malformed reply: {error}"
        raise self.failure(problem)

    def failure(self, problem: str) -> PolicyError:
        """Also hangs up, so that a late reply never answers the next observation."""
        self.close()
        return PolicyError(self._without_key(f"The policy server at {self.url} {problem}"))

    def close(self) -> None:
        if self._socket is not None:
            self._socket.close()
            self._socket = None

    def _opened(self) -> ClientConnection:
        if self._socket is None:
            raise PolicyError(f"The connection to the policy server at {self.url} has been lost")
        return self._socket

    def _stream(self) -> socket.socket:
        try:
            address = parse_uri(self.url)
            stream = socket.create_connection((address.host, address.port), CONNECT_SECONDS)
        except (OSError, WebSocketException, UnicodeError) as error:
            raise PolicyUnusable(f"Cannot reach the policy server at {self.url}: {error}. {_ADVICE}") from error
        # Without this, a server that has stopped reading would block a large request for ever.
        seconds, fraction = divmod(self.timeout, 1)
        stream.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, struct.pack("ll", int(seconds), int(fraction * 1e6)))
        return stream

    def _without_key(self, text: str) -> str:
        """A server may quote the request's headers in an error."""
        return text.replace(self.api_key, "[key]") if self.api_key else text
