"""Starts env and policy servers as child processes. Each prints its address when it is ready."""

import json
import logging
import os
import select
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO, Any, cast

logger = logging.getLogger(__name__)

ENV_SERVER = "simulators.server"
STARTUP_SECONDS = 300.0
_NOTICE_SECONDS = 30.0

# Workers already fill the cores, so a thread pool inside each server would only fight the others.
# One thread also makes a CPU policy's arithmetic the same on every worker.
_ONE_THREAD = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "LP_NUM_THREADS": "0", "PJRT_NPROC": "1"}


class ServerFailed(RuntimeError):
    pass


class ServerProcess:
    """Starts at once and loads in the background; `url` waits for it."""

    def __init__(self, title: str, command: Sequence[str]) -> None:
        self._title = title
        self._url: str | None = None
        self._last_lines: deque[str] = deque(maxlen=3)
        self._process = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            bufsize=0,
            env={**_ONE_THREAD, **os.environ},
        )
        self._relay = self._relay_lines(cast(IO[bytes], self._process.stderr))

    @property
    def url(self) -> str:
        output = cast(IO[bytes], self._process.stdout)
        began = time.monotonic()
        while self._url is None:
            if not select.select([output], [], [], min(_NOTICE_SECONDS, STARTUP_SECONDS))[0]:
                if (waited := time.monotonic() - began) >= STARTUP_SECONDS:
                    raise ServerFailed(f"The {self._title} is alive, but not listening after {STARTUP_SECONDS:g} s.")
                logger.info("The %s is still loading, after %.0f s", self._title, waited)
                continue
            line = output.readline().decode(errors="replace")
            if not line:
                status = self._process.wait()
                self._relay.join(2)
                cause = "\n".join(self._last_lines) or "It printed nothing."
                raise ServerFailed(f"The {self._title} exited with status {status} while starting.\n{cause}")
            if line.startswith("ws://"):
                self._url = line.strip()
                self._relay_lines(output)
            else:
                sys.stderr.write(line)
        return self._url

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def close(self) -> None:
        self._process.kill()  # it holds nothing worth saving, and may be hung
        self._process.wait()

    def _relay_lines(self, pipe: IO[bytes]) -> threading.Thread:
        def relay() -> None:
            with pipe:
                for raw in pipe:
                    line = raw.decode(errors="replace")
                    sys.stderr.write(line)
                    if line.startswith("Traceback"):
                        self._last_lines.clear()
                    elif line.strip() and not line.startswith("  File") and not line.startswith("    "):
                        self._last_lines.append(line.rstrip())

        thread = threading.Thread(target=relay, daemon=True)
        thread.start()
        return thread


def start_env_server(
    adapter: str, config: Mapping[str, Any], server: Sequence[str] = (sys.executable, "-m", ENV_SERVER)
) -> ServerProcess:
    return ServerProcess("simulator", [*server, adapter, "--config", json.dumps(config)])


def start_policy_server(checkpoint: Path) -> ServerProcess:
    return ServerProcess("policy server", [sys.executable, "-m", "policies.serving.server", str(checkpoint)])
