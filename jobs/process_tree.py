"""A child process whose descendants all end with it, and with us."""

import json
import os
import subprocess
import sys
import time
import uuid
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, cast

import psutil

from episodes import child_environment

_KEEPER = Path(__file__).with_name("keeper.py")
_MARK = "PROCESS_TREE_"  # begins a variable that descendants inherit, by which we find them without a keeper
_POLL_SECONDS = 0.01


class ProcessTree(subprocess.Popen[bytes]):
    """The process itself is a `jobs.keeper`, which ends with the command's status once no descendant is left."""

    def __init__(
        self,
        command: Sequence[str],
        *,
        env: Mapping[str, str],
        grace_seconds: float = 0,
        scratch: str | None = None,
        **options: Any,
    ) -> None:
        """The command has `grace_seconds` between TERM and KILL. The folder `scratch` is deleted afterwards."""
        self._mark = f"{_MARK}{uuid.uuid4().hex}"
        marks = {name: "1" for name in [*os.environ, self._mark] if name.startswith(_MARK)}
        super().__init__(
            [sys.executable, "-I", "-S", str(_KEEPER)],
            env=child_environment.listed(),
            stdin=subprocess.PIPE,
            start_new_session=True,  # so that what kills our process group spares it
            **options,
        )
        self._leash = cast(IO[bytes], self.stdin)
        self._born = psutil.Process(self.pid).create_time()
        order = {
            "command": command,
            "environment": {**env, **marks},
            "grace_seconds": grace_seconds,
            "scratch": scratch,
        }
        self._leash.write(f"{json.dumps(order)}\n".encode())
        self._leash.flush()

    def end(self) -> None:
        """Returns when the command and all its descendants have gone."""
        self._leash.close()
        self.terminate()  # a fork of this process may hold the pipe open
        if self.wait() < 0 or sys.platform != "linux":  # the keeper may have been killed, or was handed no orphans
            while self._kill_marked():
                time.sleep(_POLL_SECONDS)

    def _kill_marked(self) -> int:
        marked = set()
        for process in psutil.process_iter():
            with suppress(psutil.Error):  # it has gone, or is another user's
                if process.create_time() >= self._born and self._mark in process.environ():
                    marked |= {process, *process.children(recursive=True)}
        killed = 0
        for process in marked:
            with suppress(psutil.Error):
                process.kill()
                killed += 1
        return killed
