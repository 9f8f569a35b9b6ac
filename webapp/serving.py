"""The WSGI server of `rollyard up` and `rollyard web`."""

import ctypes
import gc
import sys
from typing import Any

from django.conf import settings
from django.core.management import CommandError
from django.core.signals import request_finished
from django.core.wsgi import get_wsgi_application
from django.urls import reverse
from waitress import create_server

_THREADS = 12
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


def web_server(host: str, port: int) -> Any:
    # Behind TLS there is a proxy, and only it may be able to reach us.
    proxy = {"trusted_proxy": "*", "trusted_proxy_headers": {"x-forwarded-for", "x-forwarded-proto"}}
    try:
        return create_server(
            _application(),
            host=host,
            port=port,
            threads=_THREADS,
            outbuf_high_watermark=2 * 2**20,  # what a download may run ahead of its client
            max_request_body_size=settings.IMPORT_LIMIT_BYTES + 2**20,  # and the rest of the form
            **proxy if settings.BEHIND_TLS else {},
        )
    except OSError as error:
        raise CommandError(f"Cannot listen on port {port}: {error}. Try another --port.") from error
