"""A client's websocket to a policy server, on which everything has a deadline."""

import logging
import socket
import struct
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import quote, urlencode, urlsplit

from websockets.exceptions import ConnectionClosed, InvalidMessage, InvalidStatus, WebSocketException
from websockets.frames import CloseCode
from websockets.sync.client import ClientConnection, connect
from websockets.uri import parse_uri

from policies.base import ConnectionLost, PolicyError, PolicyUnusable
from rollyard import api_keys
from rollyard.codec import CodecError

logger = logging.getLogger(__name__)

CONNECT_SECONDS = 10.0
MAX_REPLY_BYTES = 64 * 2**20
# How long a server may be unreachable. One that has never answered is more likely a wrong address than a restart.
_FIRST_CONTACT_SECONDS, _RECONNECT_SECONDS, _PAUSE_SECONDS = 5.0, 60.0, 0.25
_SHORTEST_LINGER_SECONDS, _LONGEST_LINGER_SECONDS = 0.02, 2.0
_LONGEST_CAUSE = 5900  # characters, of a traceback
_ADVICE = "Check that it is running, that the workers can reach this address, and that the protocol is right."
_UNASKED = "sent a reply that nobody asked for, so its replies may have answered earlier observations"


class _Unreachable(PolicyUnusable):
    """Nothing listens, or it hung up before sending metadata, or a proxy says that the server behind it is down."""


# For a server behind a tunnel. It calls its argument with an address and a key until that succeeds, or gives up.
Dialling = Callable[[Callable[[str, str], None]], None]


@dataclass
class Link:
    url: str
    timeout: float = 120.0  # seconds for one reply
    api_key: str = field(default="", repr=False)
    known_alive: bool = False  # OpenPI sends no metadata while it infers, so wait as long as for a reply
    has_died: Callable[[], bool] = lambda: False  # known only of a server that we started. Nobody waits for it then
    key_parameter: str | None = None  # the query parameter that carries the key, in place of a header
    dialling: Dialling | None = None
    _socket: ClientConnection | None = field(default=None, init=False)
    _reply_seconds: list[float] = field(default_factory=list, init=False)  # on this connection
    is_fresh: bool = field(default=False, init=False)  # open, and nothing has been sent since the server metadata

    def __post_init__(self) -> None:
        self.title = f"The policy server at {self.url}"

    @property
    def is_open(self) -> bool:
        return self._socket is not None

    def open(self, protocol: str, read_metadata: Callable[[bytes | str], None], hello: bytes | None = None) -> None:
        """Waits a bounded time for a server that is down. `read_metadata` raises ValueError on a wrong message."""
        seconds = min(self._metadata_seconds, _RECONNECT_SECONDS) if self.known_alive else _FIRST_CONTACT_SECONDS
        deadline, announced = time.monotonic() + seconds, False

        def dial(url: str, api_key: str) -> None:
            self.url, self.api_key = url, api_key
            self._open_once(protocol, read_metadata, hello)

        if self.dialling:
            self.dialling(dial)
        while not self.is_open:
            try:
                self._open_once(protocol, read_metadata, hello)
            except _Unreachable as error:
                if self.has_died():
                    raise
                if time.monotonic() > deadline:
                    raise PolicyUnusable(f"{error}, after trying for {seconds:g} s. {_ADVICE}") from None
                if not announced:
                    logger.warning("%s. Trying again for up to %g s.", error, seconds)
                    announced = True
                time.sleep(_PAUSE_SECONDS)
        self.known_alive, self.is_fresh, self._reply_seconds = True, True, []

    def tell(self, frame: bytes) -> None:
        connection, self.is_fresh = self._opened(), False
        if self._has_unasked_message(0):
            raise self.failure(_UNASKED)
        began = time.monotonic()
        try:
            connection.send(frame)
        except (OSError, WebSocketException) as error:
            raise self._broken(error, began) from None

    def ask(self, frame: bytes, decode: Callable[[bytes], dict[str, Any]]) -> dict[str, Any]:
        began = time.monotonic()
        self.tell(frame)
        try:
            reply = self._opened().recv(max(0, began + self.timeout - time.monotonic()))
        except (OSError, WebSocketException) as error:
            raise self._broken(error, began) from None
        self._reply_seconds.append(time.monotonic() - began)
        if isinstance(reply, str):
            raise self._reported(reply)
        try:
            return decode(reply)
        except CodecError as error:
            raise self.failure(f"sent a malformed reply: {error}") from None

    def expect_silence(self, *, linger: bool) -> None:
        """Call it after an episode's last reply. If the server has ever replied twice, one more reply is on its way.

        With `linger` it waits for that one, for twice as long as replies have taken.
        """
        usual = max(self._reply_seconds[1:], default=0)  # the first may have waited for the model to compile
        seconds = min(max(2 * usual, _SHORTEST_LINGER_SECONDS), _LONGEST_LINGER_SECONDS)
        if self._has_unasked_message(seconds if linger else 0):
            raise self.failure(_UNASKED)

    def failure(self, problem: str, kind: type[PolicyError] = PolicyError) -> PolicyError:
        """Also hangs up, so that a late reply never answers the next observation."""
        self.close()
        return kind(self.without_key(f"{self.title} {problem}"))

    def close(self) -> None:
        if self._socket is not None:
            self._socket.close()
        self._socket, self.is_fresh = None, False

    def without_key(self, text: str) -> str:
        """Redacts the API key, since a server may quote the request's headers or address."""
        if not self.api_key:
            return text
        return text.replace(quote(self.api_key, safe=""), self.api_key).replace(self.api_key, "[key]")

    def _address_and_headers(self) -> tuple[str, dict[str, str]]:
        """One of the two carries the API key, so messages show only `url`."""
        if not self.api_key:
            return self.url, {}
        if not self.key_parameter:
            return self.url, {api_keys.HEADER: api_keys.SCHEME + self.api_key}
        parts, key = urlsplit(self.url), urlencode({self.key_parameter: self.api_key})
        return parts._replace(query=f"{parts.query}&{key}" if parts.query else key).geturl(), {}

    @property
    def _metadata_seconds(self) -> float:
        return max(self.timeout, CONNECT_SECONDS) if self.known_alive else CONNECT_SECONDS

    def _open_once(self, protocol: str, read_metadata: Callable[[bytes | str], None], hello: bytes | None) -> None:
        stream = self._stream()
        address, headers = self._address_and_headers()
        try:
            # No pings: OpenPI infers on its event loop and would miss them. Replies have a deadline instead.
            self._socket = connect(
                address,
                sock=stream,
                additional_headers=headers,
                open_timeout=self._metadata_seconds,
                close_timeout=1,
                ping_interval=None,
                max_size=MAX_REPLY_BYTES,
                compression=None,
                proxy=None,
            ).__enter__()  # it outlives this call, and `close` ends it
            if hello is not None:
                self._socket.send(hello)
            first = self._socket.recv(self._metadata_seconds)
            read_metadata(self.without_key(first) if isinstance(first, str) else first)
        except (OSError, ValueError, WebSocketException) as error:
            self.close()
            stream.close()
            status = error.response.status_code if isinstance(error, InvalidStatus) else 0
            if status in (401, 403):
                what = "refused the API key" if self.api_key else "wants an API key"
                message = f"The policy server at {self.url} {what}. Register it with the right one."
                raise PolicyUnusable(message) from None
            message = self.without_key(f"No {protocol} metadata from the policy server at {self.url}: {error}")
            if status >= 500 or isinstance(error, ConnectionError | ConnectionClosed | InvalidMessage):
                raise _Unreachable(message) from (error if self.dialling else None)
            if self.dialling and isinstance(error, CodecError) and isinstance(first, str):  # it could not be built
                raise PolicyUnusable(str(self._reported(first))) from None
            raise PolicyUnusable(f"{message}. {_ADVICE}") from None

    def _has_unasked_message(self, seconds: float) -> bool:
        with suppress(TimeoutError, ConnectionClosed):  # the next request, if there is one, reports a closed connection
            if isinstance(message := self._opened().recv(seconds), str):
                raise self._reported(message)
            return True
        return False

    def _reported(self, cause: str) -> PolicyError:
        return self.failure(f"failed: {self.without_key(cause).replace(chr(0), '').strip()[-_LONGEST_CAUSE:]}")

    def _broken(self, error: Exception, began: float) -> PolicyError:
        if isinstance(error, TimeoutError) or time.monotonic() - began >= self.timeout:
            return self.failure(f"gave no answer in {self.timeout:g} s")
        # These say that the server failed or sent too much, and not that it went away.
        frames = (error.rcvd, error.sent) if isinstance(error, ConnectionClosed) else ()
        faults = (CloseCode.INTERNAL_ERROR, CloseCode.MESSAGE_TOO_BIG)
        hopeless = any(frame and frame.code in faults for frame in frames) or self.has_died()
        return self.failure(f"closed the connection: {error}", PolicyError if hopeless else ConnectionLost)

    def _opened(self) -> ClientConnection:
        if self._socket is None:
            raise PolicyError(f"The connection to the policy server at {self.url} has been lost")
        return self._socket

    def _stream(self) -> socket.socket:
        try:
            address = parse_uri(self.url)
            stream = socket.create_connection((address.host, address.port), CONNECT_SECONDS)
        except (OSError, WebSocketException, UnicodeError) as error:
            raise _Unreachable(f"Cannot reach the policy server at {self.url}: {error}") from error
        # Without this, a server that has stopped reading would block a large request for ever.
        seconds, fraction = divmod(self.timeout, 1)
        stream.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, struct.pack("ll", int(seconds), int(fraction * 1e6)))
        return stream
