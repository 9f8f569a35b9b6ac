"""Runs all of a server's model code on one thread, whichever connection asks.

A model that torch has compiled with CUDA graphs works only on the thread that first ran it. Gradient mode, the current
GPU and a GL context belong to a thread too.
"""

import logging
import queue
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from websockets.sync.server import Server

from rollyard.policy import websocket_server
from rollyard.policy.websocket_server import Connection, Reported

logger = logging.getLogger(__name__)

T = TypeVar("T")

_STOPPED = "The policy server has been stopped."


class ModelThread:
    """The model's thread is the one that calls `serve`, which should be the one that loaded the model."""

    def __init__(self) -> None:
        self._waiting: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]]] = queue.SimpleQueue()
        self._unanswered: set[Future[Any]] = set()
        self._lock, self._stopped = threading.Lock(), False

    def run(self, work: Callable[[], T]) -> T:
        """Called on a connection's thread. It waits for its turn, and returns or raises what `work` does."""
        answer: Future[T] = Future()
        with self._lock:
            if self._stopped:
                raise Reported(_STOPPED)
            self._unanswered.add(answer)
        self._waiting.put((work, answer))
        return answer.result()

    @contextmanager
    def connect(self, build: Callable[[], Connection]) -> Iterator[Connection]:
        """A connection that is built, and answers, on the model's thread."""
        yield _Forwarding(self.run(build), self)

    def serve(self, server: Server) -> None:
        """Prints the address, and does the connections' work until interrupted."""
        with server:
            threading.Thread(target=server.serve_forever, daemon=True).start()
            try:
                websocket_server.announce(server)
                while True:
                    self._do(*self._waiting.get())
            except KeyboardInterrupt:
                logger.info("Stopped")
            finally:
                self._refuse_the_rest()

    def _do(self, work: Callable[[], Any], answer: Future[Any]) -> None:
        try:
            answer.set_result(work())
        except Exception as error:  # noqa: BLE001 (`run` raises it)
            answer.set_exception(error)
        with self._lock:
            self._unanswered.remove(answer)

    def _refuse_the_rest(self) -> None:
        with self._lock:
            self._stopped = True
            for answer in self._unanswered:
                if not answer.done():
                    answer.set_exception(Reported(_STOPPED))


@dataclass(frozen=True)
class _Forwarding:
    inner: Connection
    thread: ModelThread

    def metadata(self) -> dict[str, Any]:
        return self.inner.metadata()

    def answer(self, request: dict[str, Any]) -> dict[str, Any] | None:
        return self.thread.run(partial(self.inner.answer, request))
