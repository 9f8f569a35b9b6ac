"""Connects to an env server. The remote adapter uses it too, so it needs only websockets."""

import os
import socket

from websockets.sync.client import ClientConnection, connect
from websockets.uri import parse_uri

from rollyard import api_keys
from rollyard.env import protocol

_CONNECT_SECONDS = 10
_MAX_REPLY_BYTES = 2**30


def open_env(url: str, api_key: str | None = None) -> ClientConnection:
    """Raises OSError or WebSocketException. With a socket of our own, no redirect or proxy can lead elsewhere."""
    place, key = parse_uri(url), api_key or os.environ.get(protocol.KEY_VARIABLE)
    stream = socket.create_connection((place.host, place.port), _CONNECT_SECONDS)
    stream.settimeout(None)
    stream.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    headers = {api_keys.HEADER: api_keys.SCHEME + key} if key else None
    try:
        return connect(
            url,
            sock=stream,
            additional_headers=headers,
            max_size=_MAX_REPLY_BYTES,
            compression=None,
            ping_interval=None,
        ).__enter__()  # it outlives this call
    except ValueError as error:
        raise ConnectionError(error) from error
