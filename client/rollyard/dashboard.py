"""The HTTP side of the client: one dashboard, reached with one token."""

import json
import os
import ssl
import time
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any, TypeVar
from urllib.parse import urlsplit

import requests

from rollyard.api_keys import is_loopback
from rollyard.console import say
from rollyard.errors import RollyardError, Unreachable
from rollyard.version import CLIENT_PROTOCOL, __version__

PATIENCE_SECONDS = 600.0  # for which a dashboard may be away in the middle of some work
_TIMEOUTS = (10, 120)  # seconds to connect, and between two parts of a reply
_PAGE = 1000
_CUT_SHORT = (ssl.SSLEOFError, ssl.SSLZeroReturnError, ssl.SSLSyscallError)  # how TLS reports a dropped connection

Result = TypeVar("Result")


class Dashboard:
    def __init__(self, url: str, token: str) -> None:
        parts = urlsplit(url)
        if parts.scheme not in ("http", "https") or not parts.hostname or parts.username:
            raise RollyardError("ROLLYARD_URL should look like https://rollyard.example.org or http://127.0.0.1:8000.")
        if not (token.isascii() and token.isprintable()):
            raise RollyardError("ROLLYARD_TOKEN holds characters that no token has. Copy it again.")
        self.url = f"{parts.scheme}://{parts.netloc}"  # people paste the address of whichever page they are on
        self.authorization = f"Bearer {token}"
        self.is_local = is_loopback(parts.hostname)  # as the end of an SSH tunnel is, which no proxy could reach
        self._agreed = False

    def link(self, path: str) -> str:
        return self.url + path

    def get(self, route: str, **query: Any) -> Any:
        """`route` is relative to /api/v1/. Parameters that are None are left out."""
        return self.request("GET", f"/api/v1/{route}", params=query).json()

    def post(self, route: str, body: Any = None) -> Any:
        text = json.dumps({} if body is None else body, default=_plain)
        return self.request("POST", f"/api/v1/{route}", data=text, headers={"Content-Type": "application/json"}).json()

    def items(self, route: str, **query: Any) -> Iterator[dict[str, Any]]:
        """Every item of a list, page by page."""
        offset = 0
        while True:
            page = self.get(route, **query, limit=_PAGE, offset=offset)
            yield from page["items"]
            if (offset := offset + _PAGE) >= page["count"]:
                return

    def request(self, method: str, path: str, **options: Any) -> requests.Response:
        """Tries once. `options` are those of `requests`. Raises Unreachable, or RollyardError if it is refused."""
        if not self._agreed:
            self._check_version()
            self._agreed = True
        return self._send(method, path, **options)

    def _send(self, method: str, path: str, **options: Any) -> requests.Response:
        if self.is_local:
            options["proxies"] = dict.fromkeys(("http", "https", "all"), "")
        try:
            # No session is kept, since threads and forked data loaders could not share one.
            reply = requests.request(
                method, self.link(path), auth=self._signed, timeout=_TIMEOUTS, allow_redirects=False, **options
            )
        except requests.RequestException as error:
            cause = _root_cause(error)
            if isinstance(error, requests.exceptions.SSLError) and not isinstance(cause, _CUT_SHORT):
                advice = "For your lab's own certificate authority, name its file in REQUESTS_CA_BUNDLE."
                raise RollyardError(f"No secure connection to {self.url}: {cause}. {advice}") from None
            raise Unreachable(f"Cannot reach Rollyard at {self.url}: {cause}.") from None
        if reply.status_code >= 300:
            raise (Unreachable if reply.status_code >= 500 else RollyardError)(self._refusal(reply), reply.status_code)
        return reply

    def _signed(self, request: requests.PreparedRequest) -> requests.PreparedRequest:
        """As `auth`, because an entry in ~/.netrc would replace a plain header."""
        request.headers["Authorization"] = self.authorization
        return request

    def _refusal(self, reply: requests.Response) -> str:
        if reply.status_code == 401:
            return f"{self.url} does not accept ROLLYARD_TOKEN. Make a token at {self.link('/account/')}"
        if reply.is_redirect:
            return f"{self.url} redirects to {reply.headers['Location']}. Set ROLLYARD_URL to Rollyard's own address."
        if _is_json(reply) and "detail" in reply.json():
            return str(reply.json()["detail"])
        return f"{self.url} answered {reply.status_code} {reply.reason} to {reply.request.path_url}."

    def _check_version(self) -> None:
        try:
            reply = self._send("GET", "/api/v1/version")
        except RollyardError as error:
            if error.status == 400:
                advice = "If that is its right name, its administrator must set the server's ROLLYARD_URL to it."
                raise RollyardError(f"The server refuses to be addressed as {self.url}. {advice}", 400) from None
            if error.status != 404:
                raise
            reply = None
        if reply is None or not _is_json(reply) or "client_protocol" not in (server := reply.json()):
            raise RollyardError(f"{self.url} is no Rollyard, or one older than this client. Check it, or upgrade it.")
        if server["client_protocol"] != CLIENT_PROTOCOL:
            older = "client" if server["client_protocol"] > CLIENT_PROTOCOL else "server"
            raise RollyardError(
                f"This client ({__version__}, protocol {CLIENT_PROTOCOL}) does not fit the server at {self.url} "
                f"({server['version']}, protocol {server['client_protocol']}). Upgrade the {older}."
            )


def dashboard() -> Dashboard:
    """The one that ROLLYARD_URL and ROLLYARD_TOKEN name now."""
    url, token = (os.environ.get(name, "").strip() for name in ("ROLLYARD_URL", "ROLLYARD_TOKEN"))
    if not url:
        raise RollyardError("Set ROLLYARD_URL to the dashboard's address, such as http://127.0.0.1:8000.")
    if not token:
        raise RollyardError("Set ROLLYARD_TOKEN to an API token. The dashboard's Account page makes one.")
    return _remembered(url, token)


_remembered = cache(Dashboard)


def retrying(request: Callable[[], Result], seconds: float = PATIENCE_SECONDS) -> Result:
    """Repeats a request while the dashboard is away. Use it only for one that does no harm if it is done twice."""
    deadline, pause = time.monotonic() + seconds, 0.0
    while True:
        try:
            return request()
        except Unreachable as error:
            if time.monotonic() > deadline:
                raise
            if not pause:
                say(f"{error} Trying again for up to {seconds / 60:.3g} minutes.")
        time.sleep(pause := min(2 * pause or 0.25, 5))


def _is_json(reply: requests.Response) -> bool:
    return reply.headers.get("Content-Type", "").startswith("application/json")


def _root_cause(error: BaseException) -> BaseException:
    return _root_cause(cause) if (cause := error.__cause__ or error.__context__) else error


def _plain(value: Any) -> Any:
    """Parameters often come as NumPy's numbers, or as paths."""
    return value.tolist() if hasattr(value, "tolist") else os.fspath(value)
