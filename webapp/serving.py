"""The WSGI server of `rollyard up` and `rollyard web`."""

import ctypes
import gc
import resource
import sys
from functools import partial
from typing import Any

from django.conf import settings
from django.core.management import CommandError
from django.core.signals import request_finished
from django.core.wsgi import get_wsgi_application
from django.urls import reverse
from waitress import create_server
from waitress.server import BaseWSGIServer

from jobs.storage import disk
from webapp import proxies
from webapp.connections import Channel, Pool
from webapp.tunnels.gate import Gate

_THREADS = 12
_CONNECTIONS, _FILES_PER_CONNECTION = 512, 8
_KB = 1024
_OBJECTS_WORTH_COLLECTING = 10_000
_M_ARENA_MAX = -8  # of glibc's mallopt


def _collect(**_: Any) -> None:
    if gc.get_count()[0] > _OBJECTS_WORTH_COLLECTING:
        gc.collect()


def _application() -> Any:
    if sys.platform == "linux" and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        mallopt(_M_ARENA_MAX, 1)  # or each thread keeps the memory of the largest page that it has made
    application = get_wsgi_application()
    reverse("home")  # imports every view
    # Collections belong between requests: within one they double a large page's time, and free none of its rows.
    gc.freeze()
    gc.set_threshold(20 * _OBJECTS_WORTH_COLLECTING)
    request_finished.connect(_collect)
    return application


def _most_connections() -> int:
    """How many connections the limit on open files allows, with a wide margin."""
    allowed, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _CONNECTIONS * _FILES_PER_CONNECTION
    possible = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
    if 0 <= allowed < possible:
        resource.setrlimit(resource.RLIMIT_NOFILE, (possible, hard))
    return possible // _FILES_PER_CONNECTION


def web_server(host: str, port: int) -> Any:
    disk.restore_reserve()
    most_connections = _most_connections()
    sockets: dict[int, Any] = {}
    try:
        server = create_server(
            proxies.behind(proxies.trusted_proxies(), _application()),
            map=sockets,
            host=host,
            port=port,
            threads=_THREADS,
            connection_limit=2 * most_connections,  # where it stops accepting, if none can be dropped
            asyncore_use_poll=True,  # `select` fails beyond 1,024 open files
            clear_untrusted_proxy_headers=False,  # `proxies` decides
            # What one connection may keep in memory.
            max_request_header_size=64 * _KB,
            inbuf_overflow=64 * _KB,
            outbuf_high_watermark=128 * _KB,
            max_request_body_size=settings.IMPORT_LIMIT_BYTES + 2**20,  # and the rest of the form
        )
    except OSError as error:
        raise CommandError(f"Cannot listen on port {port}: {error}. Try another --port.") from error
    channel = partial(
        Channel, pool=Pool(server.task_dispatcher, _THREADS), gate=Gate(), most_connections=most_connections
    )
    for listener in sockets.values():  # a name such as localhost has several addresses
        if isinstance(listener, BaseWSGIServer):
            listener.channel_class = channel
    return server
