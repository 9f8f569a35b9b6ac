"""Makes waitress's connections cheap enough that slow or unknown clients cannot use the server up.

Waitress has no settings for these rules, so they extend its channel, which is one client's connection:

- A thread that waits for a slow reader leaves the pool, and another takes its place.
- When connections or waiting threads reach their limit, the client that has been silent longest is dropped.
- A large body is read only once the application has said that its sender may upload.
- A request for a tunnel's websocket takes its connection out of waitress's hands.
"""

import io
import socket
import threading
from collections.abc import Iterable
from contextlib import closing, suppress
from typing import Any

from django.db import connections
from django.urls import reverse
from waitress.channel import HTTPChannel
from waitress.utilities import RequestEntityTooLarge

from webapp.tunnels.gate import PATH, Gate

_MOST_WAITING = 128
_SMALL_BODY_BYTES = 3 * 2**20  # a little more than Django takes in a form or in JSON
_REFUSAL = "Only an upload on the Import page may be this large, and only from a member who is signed in."


class Pool:
    """Keeps the same number of threads free for pages, however many wait for their clients."""

    def __init__(self, dispatcher: Any, threads: int) -> None:
        self._dispatcher, self._threads = dispatcher, threads
        self._lock = threading.Lock()
        self.waiting: set[Channel] = set()

    def set_aside(self, channel: "Channel") -> None:
        with self._lock:
            if channel not in self.waiting:
                _make_room_among(self.waiting, _MOST_WAITING)
                self.waiting.add(channel)
                self._dispatcher.set_thread_count(self._threads + len(self.waiting))

    def take_back(self, channel: "Channel") -> None:
        with self._lock:
            if channel in self.waiting:
                self.waiting.remove(channel)
                self._dispatcher.set_thread_count(self._threads + len(self.waiting))


class Channel(HTTPChannel):
    request: Any

    def __init__(
        self, server: Any, *arguments: Any, pool: Pool, gate: Gate, most_connections: int, **options: Any
    ) -> None:
        self._pool, self._gate, self.dropped = pool, gate, False
        self._may_be_large: Any = None  # the request whose sender may upload
        self._asking = False
        _make_room_among(list(server.active_channels.values()), most_connections)
        super().__init__(server, *arguments, **options)

    @property
    def waits_for_client(self) -> bool:
        return not self.requests or self in self._pool.waiting

    def drop(self) -> None:
        """Any thread may call this. The server's loop then sees the hang-up, and closes the channel."""
        self.dropped = True
        if connected := self.socket:
            with suppress(OSError):  # the client has left by itself
                connected.shutdown(socket.SHUT_RDWR)

    def service(self) -> None:
        try:
            request = self.requests[0]
            if not request.error and self.socket and (path := PATH.fullmatch(request.path)):
                self._gate.take(self._given_up(), path, request.headers)
            else:
                super().service()
        finally:
            connections.close_all()  # Django does not, for a file that the server's loop sends
            self._pool.take_back(self)

    def _given_up(self) -> socket.socket:
        """The server's loop closes its own descriptor, and the connection lives on in this copy."""
        stream = self.socket.dup()
        with self.requests_lock:
            self.will_close, self.requests = True, list[Any]()
        self.server.pull_trigger()
        return stream

    def _flush_outbufs_below_high_watermark(self) -> None:
        if self.total_outbufs_len > self.adj.outbuf_high_watermark:
            connections.close_all()  # PostgreSQL has only a hundred
            self._pool.set_aside(self)
        super()._flush_outbufs_below_high_watermark()

    def readable(self) -> bool:
        return not self._asking and super().readable()

    def received(self, data: bytes) -> bool:
        taken, request = super().received(data), self.request
        unasked = request is not None and request is not self._may_be_large
        if unasked and max(request.content_length, request.body_bytes_received) > _SMALL_BODY_BYTES:
            self._asking = True
            self.server.add_task(_UploadCheck(self))  # in a thread, since it reads the database
        return taken

    def resume(self, *, may_upload: bool) -> None:
        with self.requests_lock:
            if may_upload:
                self._may_be_large = self.request
            else:
                self.request.error = RequestEntityTooLarge(_REFUSAL)
                self.requests.append(self.request)
                self.request = None
                if len(self.requests) == 1:
                    self.server.add_task(self)
            self._asking = False
        self.server.pull_trigger()


class _UploadCheck:
    """Whoever may open the Import page may upload to it. So this asks for that page with the sender's headers."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel

    def service(self) -> None:
        may_upload = False
        try:
            may_upload = self._opens_the_page()
        finally:
            self._channel.resume(may_upload=may_upload)

    def cancel(self) -> None:
        self._channel.cancel()

    def _opens_the_page(self) -> bool:
        channel, statuses = self._channel, []
        environ = channel.task_class(channel, channel.request).get_environment()
        if environ["PATH_INFO"] != reverse("launch", args=["import"]):
            return False
        environ |= {"REQUEST_METHOD": "HEAD", "QUERY_STRING": "", "CONTENT_LENGTH": "0", "wsgi.input": io.BytesIO()}
        with closing(channel.server.application(environ, lambda status, _: statuses.append(status))):
            return statuses == ["200 OK"]


def _make_room_among(channels: Iterable[Channel], most: int) -> None:
    kept = [channel for channel in channels if not channel.dropped]
    if len(kept) >= most and (waiting := [channel for channel in kept if channel.waits_for_client]):
        min(waiting, key=lambda channel: channel.last_activity).drop()
