"""A web process on a home that the benchmark fills by itself, through Django."""

import os
import socket
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager
from http.client import HTTPConnection, HTTPResponse
from pathlib import Path

import django

from jobs.processes.servers import answers
from perf.lab import until
from perf.site import ROLLYARD


def open_home(home: str) -> None:
    """Models can be imported after this."""
    os.environ |= {"ROLLYARD_HOME": home, "DJANGO_SETTINGS_MODULE": "webapp.settings"}
    django.setup()

    from jobs.site.home import prepare

    prepare()


class Web:
    def __init__(self, process_id: int, port: int) -> None:
        from django.conf import settings
        from django.test import Client

        from webapp.access import member_named

        self._process_id, self.address = process_id, f"127.0.0.1:{port}"
        self.client = Client(SERVER_NAME="127.0.0.1")  # in this process
        self.client.force_login(member_named("perf"))
        self.cookie = settings.SESSION_COOKIE_NAME, self.client.cookies[settings.SESSION_COOKIE_NAME].value

    @contextmanager
    def get(self, path: str) -> Iterator[HTTPResponse]:
        connection = HTTPConnection(self.address, timeout=600)
        try:
            connection.request("GET", path, headers={"Cookie": "=".join(self.cookie)})
            reply = connection.getresponse()
            if reply.status != 200:
                raise RuntimeError(f"{path} answered {reply.status}")
            yield reply
        finally:
            connection.close()

    def milliseconds(self, path: str) -> float:
        began = time.perf_counter()
        with self.get(path) as reply:
            reply.read()
        return 1000 * (time.perf_counter() - began)

    @property
    def peak_megabytes(self) -> float:
        lines = Path(f"/proc/{self._process_id}/status").read_text().splitlines()
        return next(int(line.split()[1]) for line in lines if line.startswith("VmHWM")) * 1024 / 1e6


@contextmanager
def serving() -> Iterator[Web]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with subprocess.Popen([*ROLLYARD, "web", "--port", str(port)], stdout=subprocess.DEVNULL) as process:
        try:
            until(lambda: answers(f"http://127.0.0.1:{port}"))
            yield Web(process.pid, port)
        finally:
            process.terminate()
