"""A websocket on a connection that the web server has handed over."""

import asyncio
import socket
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Self

from django.conf import settings
from websockets.frames import CloseCode, Frame, Opcode
from websockets.http11 import Response
from websockets.protocol import State
from websockets.server import ServerProtocol

from rollyard.tunnel import MAX_MESSAGE_BYTES

_READ_BYTES = 2**20
_PINGS_BEFORE_GIVING_UP = 6


class WebSocket:
    """It passes frames on without joining them, and needs no thread."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer
        self._protocol = ServerProtocol(state=State.OPEN, max_size=MAX_MESSAGE_BYTES)

    @classmethod
    async def accepted(cls, stream: socket.socket, response: Response) -> Self:
        reader, writer = await asyncio.open_connection(sock=stream, limit=_READ_BYTES)
        writer.write(response.serialize())
        return cls(reader, writer)

    async def frames(self) -> AsyncIterator[Frame]:
        """Data frames, until it closes or falls silent. Its pings also keep a proxy from closing it as idle."""
        unanswered = 0
        while unanswered < _PINGS_BEFORE_GIVING_UP and self._is_open:
            try:
                async with asyncio.timeout(settings.SILENT_SECONDS / _PINGS_BEFORE_GIVING_UP):
                    data = await self._reader.read(_READ_BYTES)
            except TimeoutError:
                unanswered += 1
                if self._is_open:
                    self._protocol.send_ping(b"")
                    self._flush()
                continue
            except OSError:
                return
            if not data:
                return
            unanswered = 0
            self._protocol.receive_data(data)
            self._flush()
            for frame in self._protocol.events_received():
                if isinstance(frame, Frame) and frame.opcode in (Opcode.BINARY, Opcode.TEXT, Opcode.CONT):
                    yield frame

    async def send(self, frame: Frame) -> None:
        """Waits while the receiver is behind, so that a tunnel holds little in memory."""
        if self._is_open:
            self._protocol.send_frame(frame)
            self._flush()
            with suppress(OSError):  # `frames` notices it too
                await self._writer.drain()

    async def pass_on_to(self, other: "WebSocket") -> None:
        """Closes both in the end. The other learns this one's close code, which tells a fault from a lost link."""
        try:
            async for frame in self.frames():
                await other.send(frame)
        finally:
            failed = (close := self._protocol.close_rcvd) and close.code == CloseCode.INTERNAL_ERROR
            other.close(CloseCode.INTERNAL_ERROR if failed else CloseCode.GOING_AWAY)
            self.close()

    def close(self, code: int = CloseCode.GOING_AWAY) -> None:
        if self._is_open:
            self._protocol.send_close(code)
            self._flush()
        self._writer.close()
        # Closing waits until all has been written, which never happens on a dead link.
        asyncio.get_running_loop().call_later(settings.SILENT_SECONDS / 6, self._writer.transport.abort)

    @property
    def _is_open(self) -> bool:
        return self._protocol.state is State.OPEN and not self._writer.is_closing()

    def _flush(self) -> None:
        for data in self._protocol.data_to_send():
            if data and not self._writer.is_closing():
                self._writer.write(data)
