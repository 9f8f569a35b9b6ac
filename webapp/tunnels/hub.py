"""Pairs each worker's websocket with one that the member's process opens. All of it runs on one event loop."""

import asyncio
import logging
import secrets
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from django.conf import settings
from django.db import DatabaseError, connection
from django.db.models.functions import Now
from websockets.frames import Frame, Opcode

from jobs.models import Tunnel
from webapp.tunnels.sockets import WebSocket

logger = logging.getLogger(__name__)


@dataclass
class Line:
    """A member's process, while it is connected."""

    tunnel: Tunnel
    control: WebSocket
    is_allowed: Callable[[], bool]  # asks the database, since a token can be revoked at any time
    workers: int = 0
    sockets: set[WebSocket] = field(default_factory=set)  # of its workers
    tickets: dict[str, asyncio.Future[WebSocket]] = field(default_factory=dict)

    @property
    def has_room(self) -> bool:
        return self.workers < self.tunnel.connections

    def close(self) -> None:
        for each in (self.control, *self.sockets):
            each.close()


class Hub:
    def __init__(self) -> None:
        self.lines: dict[int, Line] = {}
        self._database = ThreadPoolExecutor(1)  # one, so that a tunnel's comings and goings are stored in their order

    async def attend(self, line: Line, site: str) -> None:
        """For as long as the member's process stays connected. It replaces a connection that may be dead."""
        pk = line.tunnel.pk
        if earlier := self.lines.get(pk):
            earlier.close()
        self.lines[pk] = line
        try:
            self._store([pk], connected=True, site=site)
            async for _ in line.control.frames():
                pass
        finally:
            line.close()
            if self.lines.get(pk) is line:
                del self.lines[pk]
                self._store([pk], connected=False)

    async def connect(self, line: Line, accepting: Awaitable[WebSocket]) -> None:
        """For as long as the worker stays connected. It may speak before the other side has come."""
        ticket, partner = secrets.token_urlsafe(16), asyncio.get_running_loop().create_future()
        line.workers += 1  # before anything is awaited, or two could take the last place
        try:
            worker = await accepting
            line.tickets[ticket] = partner
            line.sockets.add(worker)
            await self._pair(line, worker, ticket, partner)
        finally:
            line.workers -= 1

    async def _pair(self, line: Line, worker: WebSocket, ticket: str, partner: asyncio.Future[WebSocket]) -> None:
        early: list[Frame] = []

        async def answer() -> None:
            client = await partner
            while early:
                await client.send(early[0])
                del early[0]
            await client.pass_on_to(worker)

        answering = asyncio.create_task(answer())
        try:
            if self.lines.get(line.tunnel.pk) is not line:  # it has left meanwhile
                return
            await line.control.send(Frame(Opcode.TEXT, ticket.encode()))
            async for frame in worker.frames():
                if partner.done() and not early:
                    await partner.result().send(frame)
                else:
                    early.append(frame)  # one request at most, since the worker then waits for its reply
        finally:
            line.sockets.discard(worker)
            line.tickets.pop(ticket, None)
            worker.close()
            if partner.done():
                partner.result().close()
            answering.cancel()

    async def keep_watch(self) -> None:
        """Tells the workers which tunnels are alive, and closes those that have lost their right."""
        while True:
            await asyncio.sleep(min(5, settings.SILENT_SECONDS / 6))
            if lines := list(self.lines.values()):
                self._store([line.tunnel.pk for line in lines], connected=True)
                for line in lines:
                    if await asyncio.wrap_future(self._database.submit(_asking, line.is_allowed)) is False:
                        line.close()

    def _store(self, tunnels: list[int], **fields: Any) -> None:
        self._database.submit(_asking, partial(Tunnel.objects.filter(pk__in=tunnels).update, seen_at=Now(), **fields))


def _asking(query: Callable[[], Any]) -> Any:
    """None if the database is away. The tunnels stay up meanwhile, and the next round stores their state."""
    try:
        return query()
    except DatabaseError as error:
        logger.warning("Cannot store or check the tunnels: %s", error)
        connection.close()
        return None
