"""Decides who may open a tunnel's websockets. These requests never reach Django, which cannot hand a socket over."""

import asyncio
import re
import secrets
import socket
import threading
from collections.abc import Coroutine, Mapping
from contextlib import suppress
from functools import cached_property, partial
from http import HTTPStatus
from typing import Any

from django.conf import settings
from django.db import DatabaseError
from websockets.datastructures import Headers
from websockets.http11 import Request, Response
from websockets.server import ServerProtocol

from jobs.models import Tunnel
from rollyard import api_keys
from rollyard.tunnel import KEY_HEADER
from webapp.models import ApiToken, Role
from webapp.tunnels.hub import Hub, Line
from webapp.tunnels.sockets import WebSocket

PATH = re.compile(r"/api/v1/tunnels/(?P<pk>[0-9]{1,15})/(?P<end>control|worker|tickets/(?P<ticket>[\w-]{1,40}))")
_MOST_SOCKETS = 1024  # a quarter of the open files that the web process asks for


class Gate:
    def __init__(self) -> None:
        self._hub, self._lock = Hub(), threading.Lock()
        self._tasks: set[object] = set()  # the loop keeps only weak references

    def take(self, stream: socket.socket, path: re.Match[str], fields: Mapping[str, str]) -> None:
        """Takes the connection over. It reads the database, so call it from one of the web server's threads."""
        headers = Headers((name.replace("_", "-"), value) for name, value in fields.items())
        response, pk = ServerProtocol().accept(Request(path[0], headers)), int(path["pk"])
        authorization, key = headers.get(api_keys.HEADER, ""), headers.get(KEY_HEADER, "")
        if response.status_code != HTTPStatus.SWITCHING_PROTOCOLS:
            _refuse(stream, response.status_code, "This address takes only websockets.")
        elif path["end"] == "worker":
            self._start(self._worker(stream, response, pk, authorization))
        elif path["ticket"]:
            self._start(self._ticket(stream, response, pk, path["ticket"], key))
        else:
            try:
                self._control(stream, response, pk, authorization.partition(" ")[2], key)
            except DatabaseError:
                _refuse(stream, HTTPStatus.SERVICE_UNAVAILABLE, "The database does not answer.")

    def _control(self, stream: socket.socket, response: Response, pk: int, token: str, key: str) -> None:
        if ApiToken.owner_of(token) is None:
            _refuse(stream, HTTPStatus.UNAUTHORIZED, "Its API token is not valid, or has been revoked.")
        elif (tunnel := _opened_by(pk, token, key)) is None:
            _refuse(stream, HTTPStatus.GONE, "What it served was deleted or taken over, or you may no longer serve it.")
        elif sum(1 + 2 * len(line.sockets) for line in list(self._hub.lines.values())) >= _MOST_SOCKETS:
            _refuse(stream, HTTPStatus.SERVICE_UNAVAILABLE, "Too many tunnels are open.")
        else:
            self._start(self._attend(stream, response, tunnel, token))

    async def _attend(self, stream: socket.socket, response: Response, tunnel: Tunnel, token: str) -> None:
        host, port = stream.getsockname()[:2]
        site = settings.PUBLIC_URL or (f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}")
        is_allowed = partial(_is_allowed, tunnel.pk, token, tunnel.client_key)
        await self._hub.attend(Line(tunnel, await WebSocket.accepted(stream, response), is_allowed), site)

    async def _worker(self, stream: socket.socket, response: Response, pk: int, authorization: str) -> None:
        line = self._hub.lines.get(pk)
        if line and not api_keys.has_key(authorization, line.tunnel.worker_key):
            _refuse(stream, HTTPStatus.UNAUTHORIZED, "Only workers may connect here.")
        elif line is None or not line.has_room:
            _refuse(stream, HTTPStatus.SERVICE_UNAVAILABLE, "The member's process is away or busy.")
        else:
            await self._hub.connect(line, WebSocket.accepted(stream, response))

    async def _ticket(self, stream: socket.socket, response: Response, pk: int, ticket: str, key: str) -> None:
        line = self._hub.lines.get(pk)
        if line is None or not _equal(key, line.tunnel.client_key) or ticket not in line.tickets:
            _refuse(stream, HTTPStatus.GONE, "No worker is waiting with this ticket.")
            return
        client = await WebSocket.accepted(stream, response)
        if partner := line.tickets.pop(ticket, None):
            partner.set_result(client)
        else:  # the worker has just left
            client.close()

    def _start(self, work: Coroutine[Any, Any, None]) -> None:
        def start() -> None:
            self._tasks.add(task := asyncio.create_task(work))
            task.add_done_callback(self._tasks.discard)

        with self._lock:
            self._loop.call_soon_threadsafe(start)

    @cached_property
    def _loop(self) -> asyncio.AbstractEventLoop:
        loop = asyncio.new_event_loop()
        threading.Thread(target=loop.run_until_complete, args=(self._hub.keep_watch(),), daemon=True).start()
        return loop


def _opened_by(pk: int, token: str, key: str) -> Tunnel | None:
    user = ApiToken.owner_of(token)
    tunnel = Tunnel.objects.filter(pk=pk, owner=user.pk).first() if user else None
    return tunnel if user and tunnel and _equal(key, tunnel.client_key) and Role.of(user) != Role.VIEWER else None


def _is_allowed(pk: int, token: str, key: str) -> bool:
    return _opened_by(pk, token, key) is not None


def _equal(sent: str, key: str) -> bool:
    return secrets.compare_digest(sent.encode(), key.encode())


def _refuse(stream: socket.socket, status: int, cause: str) -> None:
    with stream, suppress(OSError):  # the caller has left
        stream.send(ServerProtocol().reject(HTTPStatus(status), f"{cause}\n").serialize())
