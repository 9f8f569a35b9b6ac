"""A run's way to a policy or an environment in a member's own process. It leads through the web process."""

import time
from collections.abc import Callable
from http import HTTPStatus
from typing import TypeVar

from django.conf import settings
from websockets.exceptions import InvalidStatus, WebSocketException

from jobs.models import Tunnel
from jobs.processes.servers import ServerLost

_PATIENCE_SECONDS = 5.0  # after which a run waits in the queue instead
_PAUSE_SECONDS = 0.25

Connected = TypeVar("Connected")


class TunnelUnavailable(ServerLost):
    """The member's process is away or busy. That says nothing about the episode, so no attempt is counted."""


def address(tunnel: Tunnel) -> str:
    tunnel.refresh_from_db(fields=["site"])  # a web process that was started again may have another port
    return f"ws{(settings.INTERNAL_URL or tunnel.site).removeprefix('http')}/api/v1/tunnels/{tunnel.pk}/worker"


def connect(tunnel: Tunnel, dial: Callable[[str, str], Connected]) -> Connected:
    """Calls `dial(url, api_key)` until it succeeds. What it raises must be the socket's error, or caused by it."""
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while True:
        try:
            return dial(url := address(tunnel), tunnel.worker_key)
        except Exception as error:
            cause = error.__cause__ or error
            if not isinstance(cause, OSError | WebSocketException):
                raise
            refused = isinstance(cause, InvalidStatus) and cause.response.status_code == HTTPStatus.SERVICE_UNAVAILABLE
            if refused or not tunnel.online:
                if time.monotonic() > deadline:
                    raise TunnelUnavailable("The member's process is away, or busy with other episodes.") from error
            elif (
                time.monotonic() > deadline + settings.SILENT_SECONDS
            ):  # by then a dead web process's tunnel is offline
                advice = "Set ROLLYARD_INTERNAL_URL on the workers to an address at which they reach the web process."
                raise ServerLost(f"This worker cannot connect to {url}: {cause}. {advice}") from error
        time.sleep(_PAUSE_SECONDS)
