"""The one way to start a child process. All its descendants end with it, and with us."""

import json
import os
import re
import select
import signal
import subprocess
import sys
import time
import uuid
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO, Literal, Self, cast

import psutil

from jobs.processes import child_environment

_KEEPER = Path(__file__).with_name("keeper.py")
_MARK = "PROCESS_TREE_"  # begins a variable that descendants inherit, by which we find them without a keeper
_POLL_SECONDS = 0.5
_MAX_LINE_BYTES = 65536
_TERMINAL_CODES = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]|\0")
# (stdout, stderr)
_STREAMS = {"log": (subprocess.PIPE, subprocess.STDOUT), "replies": (subprocess.PIPE,) * 2, "terminal": (None, None)}


class ProcessFailed(RuntimeError):
    pass


class Lines:
    """Reads a pipe as lines of text, and never waits longer than it is told to."""

    def __init__(self, pipe: IO[bytes] | None) -> None:
        self._pipe, self._unfinished = pipe, b""
        self.last: deque[str] = deque(maxlen=3)  # these usually say why a process failed

    @property
    def is_open(self) -> bool:
        return self._pipe is not None

    def read(self, seconds: float) -> list[str]:
        if self._pipe is None or not select.select([self._pipe], [], [], seconds)[0]:
            return []
        if not (data := os.read(self._pipe.fileno(), _MAX_LINE_BYTES)):
            self._pipe.close()
            self._pipe = None
        *lines, unfinished = (self._unfinished + (data or b"\n")).split(b"\n")
        self._unfinished = unfinished[-_MAX_LINE_BYTES:]
        return [text for line in lines if (text := self._noted(line))]

    def batches(self) -> Iterator[list[str]]:
        """The new lines, at least twice a second, until the pipe closes."""
        while self.is_open:
            yield self.read(_POLL_SECONDS)

    def rest(self) -> list[str]:
        """What is left to read once the process has ended."""
        lines = []
        while self._pipe and select.select([self._pipe], [], [], 0)[0]:
            lines += self.read(0)
        return lines

    def _noted(self, line: bytes) -> str:
        """A progress bar redraws its line, so only what was drawn last counts."""
        text = _TERMINAL_CODES.sub("", line.decode(errors="replace")).rstrip().rpartition("\r")[2]
        if text.startswith("Traceback"):
            self.last.clear()
        elif text and not text.startswith("  "):
            self.last.append(text[:1000])
        return text


class Process(subprocess.Popen[bytes]):
    """The process itself is a keeper (see keeper.py), which ends with the command's status once nothing is left."""

    def __init__(
        self,
        command: Sequence[str],
        environment: Mapping[str, str],
        *,
        directory: Path | str | None = None,
        output: Literal["log", "replies", "terminal"] = "log",
        grace_seconds: float = 0,
        scratch: str | None = None,
    ) -> None:
        """`output` sends both streams to `log`, or stdout to `replies` and stderr to `log`, or both to our own.

        The command has `grace_seconds` between TERM and KILL. The folder `scratch` is deleted afterwards.
        """
        self._mark = f"{_MARK}{uuid.uuid4().hex}"
        marks = {name: "1" for name in [*os.environ, self._mark] if name.startswith(_MARK)}
        super().__init__(
            [sys.executable, "-I", "-S", str(_KEEPER)],
            env=child_environment.listed(),
            cwd=directory,
            stdin=subprocess.PIPE,
            stdout=_STREAMS[output][0],
            stderr=_STREAMS[output][1],
            start_new_session=True,  # so that a signal to our process group, such as Ctrl-C, does not reach it
        )
        self.log, self.replies = Lines(self.stderr or self.stdout), Lines(self.stderr and self.stdout)
        self._keeper_input = cast(IO[bytes], self.stdin)
        self._born = psutil.Process(self.pid).create_time()
        order = {"command": command, "environment": {**environment, **marks}, "scratch": scratch}
        self._keeper_input.write(f"{json.dumps(order | {'grace_seconds': grace_seconds})}\n".encode())
        self._keeper_input.flush()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.end()
        super().__exit__(None, None, None)

    def output(self) -> Iterator[list[str]]:
        """The log's new lines, at least twice a second, until the process ends."""
        while self.poll() is None:
            yield self.log.read(_POLL_SECONDS)
        yield self.log.rest()

    def ends_within(self, seconds: float) -> bool:
        with suppress(subprocess.TimeoutExpired):
            self.wait(seconds)
        return self.returncode is not None

    @property
    def ending(self) -> str:
        status = self.wait()
        return f"was killed by {signal.Signals(-status).name}" if status < 0 else f"exited with status {status}"

    def end(self) -> None:
        """Returns when the command and all its descendants have gone."""
        self._keeper_input.close()
        self.send_signal(signal.SIGHUP)  # a fork of this process may hold the pipe open
        if self.wait() < 0 or sys.platform != "linux":  # the keeper may have been killed, or was handed no orphans
            while self._kill_marked():
                time.sleep(0.01)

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


def output_of(command: Sequence[str], environment: Mapping[str, str], seconds: float = 3600) -> str:
    """Runs a command that has little to say, and returns its stdout. Raises ProcessFailed with the cause."""
    replies, deadline = [], time.monotonic() + seconds
    with Process(command, environment, output="replies") as process:
        while not process.ends_within(0.05):
            replies += process.replies.rest()
            process.log.rest()
            if time.monotonic() > deadline:
                raise ProcessFailed(f"It gave no answer in {seconds:g} s.")
        process.log.rest()
        replies += process.replies.rest()
        if process.returncode:  # some, such as nvidia-smi, give the cause on stdout
            raise ProcessFailed("\n".join(process.log.last or process.replies.last) or f"It {process.ending}.")
        return "\n".join(replies)
