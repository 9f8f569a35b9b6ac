"""One policy server for all the processes of a run that have the same host and GPUs.

The first to come starts it, and keeps it until the others have left. Locks end with their process, however it dies.
"""

import fcntl
import hashlib
import os
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import IO

from django.conf import settings

from jobs.processes.servers import ServerProcess, answers

_POLL_SECONDS = 0.1


class SharedServer:
    def __init__(self, key: str, start: Callable[[], ServerProcess]) -> None:
        name = f"{socket.gethostname()} {os.environ.get('CUDA_VISIBLE_DEVICES')} {key}"
        folder = settings.SCRATCH / "servers"
        folder.mkdir(parents=True, exist_ok=True)
        self._stem, self._start = folder / hashlib.sha256(name.encode()).hexdigest()[:16], start
        self._owning = self._file("owner").open("a")
        self._using: IO[str] | None = None
        self._own: ServerProcess | None = None
        self._url = ""
        self._try_to_own()

    @property
    def url(self) -> str:
        while not self._url:
            if self._own:
                self._url = self._own.url
                self._file("url").write_text(f"{self._url}\n")
            elif not self._try_to_own():
                self._try_to_join()
        return self._url

    @property
    def alive(self) -> bool:
        if self._own or not self._url:
            return self._own is None or self._own.alive
        with suppress(OSError), socket.create_connection(("127.0.0.1", int(self._url.rpartition(":")[2])), 1) as probe:
            probe.sendall(b"GET /healthz HTTP/1.1\r\nHost: here\r\n\r\n")  # a busy server need not answer it
            return True
        return False

    def has_died(self) -> bool:
        return self._own.has_died() if self._own else not self.alive

    def close(self) -> None:
        if self._own:
            with self._file("users").open("a") as users:
                if self._own.alive:
                    fcntl.flock(users, fcntl.LOCK_EX)  # waits for them to leave, while more may join
                self._file("url").write_text("")
                self._own.close()
        for file in filter(None, (self._using, self._owning)):
            file.close()
        self._own = None

    def _file(self, ending: str) -> Path:
        return self._stem.with_suffix(f".{ending}")

    def _try_to_own(self) -> bool:
        try:
            fcntl.flock(self._owning, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        self._file("url").write_text("")  # a dead owner's
        self._own = self._start()
        return True

    def _try_to_join(self) -> None:
        users = self._file("users").open("a")
        fcntl.flock(users, fcntl.LOCK_SH)
        text = self._file("url").read_text() if self._file("url").exists() else ""
        if text.endswith("\n") and answers(text.strip()):
            self._using, self._url = users, text.strip()
        else:
            users.close()
            time.sleep(_POLL_SECONDS)
