"""Starts env and policy servers as child processes. Ours print their address when they are ready."""

import json
import logging
import signal
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import closing
from http.client import HTTPConnection, HTTPException
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from jobs.processes import child_environment
from jobs.processes.process import Lines, Process
from rollyard.env import protocol
from rollyard.policy.websocket_server import LOOPBACK

logger = logging.getLogger(__name__)

ENV_SERVER = "rollyard.env.server"
STARTUP_SECONDS = 300.0
_NOTICE_SECONDS, _POLL_SECONDS = 30.0, 0.2

# Workers already fill the cores, so a thread pool inside each server would only fight the others.
# One thread also makes a CPU policy's arithmetic the same on every worker.
ONE_THREAD = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "LP_NUM_THREADS": "0", "PJRT_NPROC": "1"}
# glibc would hand each frame's buffers back to the system, and fault them in again for the next.
KEEP_BUFFERS = {"MALLOC_MMAP_THRESHOLD_": str(4 * 2**20), "MALLOC_TRIM_THRESHOLD_": str(16 * 2**20)}


class ServerFailed(RuntimeError):
    pass


class ServerLost(ServerFailed):
    """It was killed, which says nothing against another attempt."""


def server_environment(*more: str) -> dict[str, str]:
    """For a server of ours. `more` names the variables that it needs besides the usual ones."""
    return ONE_THREAD | child_environment.listed(*child_environment.OUR_PYTHON, *more)


def answers(url: str) -> bool:
    """Asks over HTTP, because servers log a bare connection as an error. Any answer will do."""
    try:
        with closing(HTTPConnection(urlsplit(url).netloc, timeout=5)) as probe:
            probe.request("GET", "/healthz")
            probe.getresponse()
    except (OSError, HTTPException):
        return False
    return True


class ServerProcess:
    """Starts at once and loads in the background; `url` waits for it."""

    def __init__(
        self,
        title: str,
        command: Sequence[str],
        environment: Mapping[str, str] | None = None,
        directory: Path | None = None,
        port: int | None = None,
        startup_seconds: float | None = None,
    ) -> None:
        """A server that has been told its `port` need print nothing."""
        self._title, self._port, self._startup_seconds = title, port, startup_seconds or STARTUP_SECONDS
        self._url: str | None = None
        self._process = Process(
            command, environment or server_environment(), directory=directory, output="log" if port else "replies"
        )
        self._relay = _relay(self._process.log)

    @property
    def url(self) -> str:
        began = noticed = time.monotonic()
        while self._url is None:
            self._url = self._answering(self._port) if self._port else self._announced()
            if self._url is None and (waited := time.monotonic() - began) >= self._startup_seconds:
                raise ServerFailed(f"The {self._title} is alive, but not listening after {self._startup_seconds:g} s.")
            if self._url is None and time.monotonic() - noticed >= _NOTICE_SECONDS:
                logger.info("The %s is still loading, after %.0f s", self._title, waited)
                noticed = time.monotonic()
        return self._url

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def has_died(self) -> bool:
        """Call it after a lost connection. A killed process closes its sockets a moment before it ends."""
        return self._process.ends_within(_POLL_SECONDS)

    def close(self) -> None:
        self._process.end()  # with no grace: it holds nothing worth saving, and may be hung

    def _announced(self) -> str | None:
        for line in self._process.replies.read(_POLL_SECONDS):
            if line.startswith(("ws://", "http://")):
                _relay(self._process.replies)
                return line
            print(line, file=sys.stderr)
        if not self._process.replies.is_open:
            raise self._exited()
        return None

    def _answering(self, port: int) -> str | None:
        if not self.alive:
            raise self._exited()
        if answers(url := f"ws://{LOOPBACK}:{port}"):
            return url
        time.sleep(_POLL_SECONDS)
        return None

    def _exited(self) -> ServerFailed:
        status = self._process.wait()
        self._relay.join(2)
        cause = "\n".join(self._process.log.last) or "It printed nothing."
        kind = ServerLost if status in (-signal.SIGKILL, -signal.SIGTERM) else ServerFailed
        return kind(f"The {self._title} {self._process.ending} while starting.\n{cause}")


def _relay(output: Lines) -> threading.Thread:
    """Copies a server's output to our own log."""
    lines = (f"{line}\n" for batch in output.batches() for line in batch)
    (thread := threading.Thread(target=sys.stderr.writelines, args=(lines,), daemon=True)).start()
    return thread


def start_env_server(
    adapter: str, config: Mapping[str, Any], server: Sequence[str] = (sys.executable, "-m", ENV_SERVER)
) -> ServerProcess:
    environment = server_environment(protocol.KEY_VARIABLE)  # it demands that key, and sends it to a remote simulator
    if "MUJOCO_EGL_DEVICE_ID" in environment:  # robosuite demands that the two agree, though they count differently
        environment.pop("CUDA_VISIBLE_DEVICES", None)
    return ServerProcess("simulator", [*server, adapter, "--config", json.dumps(config)], environment=environment)


def start_policy_server(checkpoint: Path, batch: int = 1) -> ServerProcess:
    command = [sys.executable, "-m", "policies.serving.server", str(checkpoint), "--batch", str(batch)]
    return ServerProcess("policy server", command)
