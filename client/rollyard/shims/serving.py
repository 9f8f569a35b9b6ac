"""What the shims that serve an external tool's model share."""

import logging
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from rollyard.policy import websocket_server
from rollyard.policy.model_thread import ModelThread
from rollyard.policy.websocket_server import Connection

logger = logging.getLogger(__name__)


def warm_up(connection: Connection, requests: Iterable[dict[str, Any]]) -> None:
    """Has the model compiled, so that no reply is late for it. The requests are guesses, so they may fail."""
    try:
        for request in requests:
            connection.answer(request)
    except Exception:
        logger.exception("The model could not be warmed up with a blank observation, so its first reply may be slow")


def serve(build: Callable[[], Connection], port: int) -> None:
    """Listens on loopback, and infers on the calling thread."""
    thread = ModelThread()
    thread.serve(websocket_server.listen(partial(thread.connect, build), websocket_server.LOOPBACK, port))
