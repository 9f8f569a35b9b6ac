"""Runs an outside program until it and all its descendants have ended, and passes its output on to the run's log."""

import os
import re
import select
import signal
import subprocess
import sys
from collections import deque
from collections.abc import Iterator
from typing import IO, Self, cast

from jobs.errors import RunFailed
from jobs.process_tree import ProcessTree
from jobs.recipes.commands import Invocation
from policies.training import HostLost

_POLL_SECONDS = 0.5
_GRACE_SECONDS = 5.0
_MAX_LINE_BYTES = 65536
_TERMINAL_CODES = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")


class Program:
    def __init__(self, title: str, invocation: Invocation, scratch: os.PathLike[str]) -> None:
        """It runs in `scratch` unless its recipe names a directory."""
        self._title = title
        self._last_lines: deque[str] = deque(maxlen=3)
        print(f"Starting {title}: {subprocess.list2cmdline(invocation.arguments)}", file=sys.stderr)
        self._process = ProcessTree(
            invocation.arguments,
            env=invocation.environment,
            cwd=invocation.directory or scratch,
            grace_seconds=_GRACE_SECONDS,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
        self._output = cast(IO[bytes], self._process.stdout)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._process.end()
        self._output.close()

    def output(self) -> Iterator[list[str]]:
        """The new lines, at least twice a second, until the program ends."""
        unfinished, pipe_open, last_round = b"", True, False
        while not last_round:
            ended = self._process.poll() is not None
            readable = select.select([self._output] * pipe_open, [], [], 0 if ended else _POLL_SECONDS)[0]
            data = os.read(self._output.fileno(), _MAX_LINE_BYTES) if readable else b""
            pipe_open = pipe_open and bool(data or not readable)
            last_round = ended and not data
            *lines, unfinished = (unfinished + data + b"\n" * last_round).split(b"\n")
            unfinished = unfinished[-_MAX_LINE_BYTES:]
            yield [text for line in lines if (text := self._logged(line))]

    def check(self, *, may_follow_another: bool = False) -> None:
        """Raises if it failed. A kill is worth another attempt, and so is a rank that another may have taken along."""
        if not (status := self._process.wait()):
            return
        if status < 0:
            raise HostLost(f"{self._title} was killed by {signal.Signals(-status).name}")
        message = "\n".join([f"{self._title} exited with status {status}.", *self._last_lines])
        raise HostLost(message) if may_follow_another else RunFailed(message)

    def _logged(self, line: bytes) -> str:
        """A progress bar redraws its line, so only what was drawn last counts."""
        text = _TERMINAL_CODES.sub("", line.decode(errors="replace")).rstrip().rpartition("\r")[2]
        if text:
            print(text, file=sys.stderr)
        if text.startswith("Traceback"):
            self._last_lines.clear()
        elif text and not text.startswith("  "):
            self._last_lines.append(text[:500])
        return text
