"""A trainer that starts processes in every way that could escape. Each holds a lock for as long as it lives.

`launch FOLDER` starts them itself, and `rank FOLDER` is for torchrun. One that finds its lock taken notes an overlap.
"""

import fcntl
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

role, folder = sys.argv[1], Path(sys.argv[2])


def live_as(name):
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    with (folder / f"{name}.lock").open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            (folder / "overlap").touch()
        (folder / f"{os.getpid()}.pid").touch()
        time.sleep(300)


def start(name, **options):
    return subprocess.Popen([sys.executable, "-S", __file__, name, str(folder)], start_new_session=True, **options)


if role == "launch":
    start("own-session")
    start("parent-of-an-orphan").wait()
    time.sleep(300)
elif role == "parent-of-an-orphan":
    start("orphan", env={})
else:
    live_as(role + os.environ.get("LOCAL_RANK", ""))
