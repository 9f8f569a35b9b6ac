"""Who a request is from. Anybody can send X-Forwarded-For, so only listed proxies are believed."""

import logging
import os
from collections.abc import Iterable, Sequence
from functools import lru_cache
from ipaddress import IPv4Network, IPv6Network, ip_address, ip_network
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

from django.conf import settings
from django.core.management import CommandError

logger = logging.getLogger(__name__)

VARIABLE = "ROLLYARD_TRUSTED_PROXIES"
_LOOPBACK = "127.0.0.1, ::1"

Networks = Sequence[IPv4Network | IPv6Network]


def trusted_proxies() -> Networks:
    """Without TLS there need be no proxy, and a client on this machine could then name any address."""
    text = os.environ.get(VARIABLE) or (_LOOPBACK if settings.BEHIND_TLS else "")
    try:
        return [ip_network(each) for each in text.replace(",", " ").split()]
    except ValueError as error:
        raise CommandError(f"{VARIABLE} should list addresses or networks, such as 10.0.0.5: {error}.") from error


def behind(proxies: Networks, application: WSGIApplication) -> WSGIApplication:
    def with_true_sender(environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        senders = environ.pop("HTTP_X_FORWARDED_FOR", "").split(",")
        scheme = environ.pop("HTTP_X_FORWARDED_PROTO", "").rpartition(",")[2].strip().lower()
        if _is_among(environ["REMOTE_ADDR"], proxies):
            if scheme in ("http", "https"):
                environ["wsgi.url_scheme"] = scheme
        elif scheme and settings.BEHIND_TLS:
            _warn_once(environ["REMOTE_ADDR"])
        # Each proxy appends its own client, so entries before the last untrusted address may be forged.
        while senders and _is_among(environ["REMOTE_ADDR"], proxies) and (sender := _address_in(senders.pop())):
            environ["REMOTE_ADDR"] = sender
        return application(environ, start_response)

    return with_true_sender


def _is_among(address: str, proxies: Networks) -> bool:
    return any(ip_address(address) in network for network in proxies)


def _address_in(text: str) -> str | None:
    """Some proxies add the port."""
    text = text.strip()
    for candidate in (text, text.rpartition(":")[0]):
        try:
            return str(ip_address(candidate.strip("[]")))
        except ValueError:
            continue
    return None


@lru_cache(maxsize=100)
def _warn_once(address: str) -> None:
    logger.warning("Ignoring the X-Forwarded headers from %s. If that is your proxy, add it to %s.", address, VARIABLE)
