"""Runs one command, and leaves none of its descendants behind. `Process` starts it.

It reads the command as one line of JSON. When the command ends, or standard input closes because the owner is done or
dead, it kills whatever is left and then ends as the command did. Linux hands it every orphan among the descendants,
so neither a new session nor a double fork escapes. SIGTERM is only passed on, since the command may have work to save.
It imports only the standard library, in order to start quickly.
"""

import ctypes
import json
import os
import resource
import select
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from glob import glob

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_CANNOT_START = 127  # as in a shell
_POLL_SECONDS = 0.01


def main() -> None:
    order = json.loads(sys.stdin.readline())
    signals, wake = os.pipe()
    os.set_blocking(wake, False)
    signal.set_wakeup_fd(wake)
    for number in (signal.SIGCHLD, signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda *_: None)
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)
    try:
        child = subprocess.Popen(
            order["command"],
            env=order["environment"],
            stdin=subprocess.DEVNULL,
            process_group=0,
            preexec_fn=lambda: _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL),  # noqa: PLW1509 (there are no threads)
        )
    except OSError as error:
        print(f"Cannot start {order['command'][0]}: {error}", file=sys.stderr)
        sys.exit(_CANNOT_START)
    while child.returncode is None:
        readable = select.select([sys.stdin, signals], [], [])[0]
        if signals not in readable or (numbers := set(os.read(signals, 99))) - {signal.SIGCHLD, signal.SIGTERM}:
            break
        if signal.SIGTERM in numbers:
            _send(child.pid, signal.SIGTERM)
        _reap(child)
    _end_all(child, order["grace_seconds"])
    if order["scratch"]:
        shutil.rmtree(order["scratch"], ignore_errors=True)
    _end_with(child.wait())


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, ctypes.c_ulong(value), 0, 0, 0)


def _reap(child: subprocess.Popen[bytes]) -> bool:
    """Collects the children that have ended. Returns whether any are left."""
    try:
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            if ended[0] == child.pid:
                child.returncode = os.waitstatus_to_exitcode(ended[1])
    except ChildProcessError:
        return False
    return True


def _end_all(child: subprocess.Popen[bytes], grace_seconds: float) -> None:
    deadline = time.monotonic() + grace_seconds
    _send(-child.pid, signal.SIGTERM)
    while _reap(child) and child.returncode is None and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
    _send(-child.pid, signal.SIGKILL)
    # The children of those that we kill become ours, and go in the next round.
    while _reap(child) and [pid for pid in _children() if _send(pid, signal.SIGKILL)]:
        time.sleep(_POLL_SECONDS)


def _send(pid: int, number: int) -> bool:
    """Returns False if the process has gone, or is another user's."""
    try:
        os.kill(pid, number)
    except (ProcessLookupError, PermissionError):
        return False
    return True


def _children() -> list[int]:
    found = []
    for path in glob("/proc/[0-9]*/stat"):
        with suppress(OSError, IndexError), open(path, "rb") as file:  # it may end while we look
            if int(file.read().rpartition(b")")[2].split()[1]) == os.getpid():
                found.append(int(path.split("/")[2]))
    return found


def _end_with(status: int) -> None:
    if status < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # the command has left its own
        if -status != signal.SIGKILL:
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    sys.exit(status)


if __name__ == "__main__":
    main()
