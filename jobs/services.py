"""The child processes of `rollyard up`."""

import ctypes
import os
import queue
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager

from django.conf import settings

from episodes import child_environment
from jobs.broker import private_url_file

_STOP_SECONDS = 15
_REDIS_START_SECONDS = 20
_PR_SET_PDEATHSIG = 1

Process = subprocess.Popen[bytes]


class ServiceFailed(RuntimeError):
    pass


def handler_that_sets(event: threading.Event) -> Callable[..., None]:
    """For signals. Setting it in the handler would wait for ever on a lock that the interrupted code holds."""
    signalled: queue.SimpleQueue[None] = queue.SimpleQueue()  # its `put` is reentrant

    def relay() -> None:
        signalled.get()
        event.set()

    threading.Thread(target=relay, daemon=True).start()
    return lambda *_, **__: signalled.put(None)


def python_environment() -> dict[str, str]:
    """For a child interpreter of ours that needs the records, and so gets every secret."""
    return {**os.environ, **_same_code()}


def listed_python_environment(*more: str) -> dict[str, str]:
    """For a child interpreter that needs no records. `more` names variables that it needs besides the usual ones."""
    return child_environment.listed(*child_environment.OUR_PYTHON, *more) | _same_code()


def _same_code() -> dict[str, str]:
    """Lets it find the same code and home, from any working directory."""
    inherited = [os.path.abspath(entry) for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep) if entry]
    return {
        "ROLLYARD_HOME": str(settings.ROLLYARD_HOME),
        "PYTHONPATH": os.pathsep.join(dict.fromkeys([str(settings.BASE_DIR), *inherited])),
        "PYTHONSAFEPATH": "1",  # a folder named `jobs` in the user's working directory must not shadow ours
    }


@contextmanager
def child_process(command: Sequence[str], environment: Mapping[str, str]) -> Iterator[Process]:
    """In a session of its own, so that Ctrl-C reaches only us and we stop the children in order."""
    prctl = ctypes.CDLL(None).prctl if sys.platform == "linux" else None
    process = subprocess.Popen(
        command,
        stdin=subprocess.DEVNULL,
        env=environment,
        start_new_session=True,
        # On Linux the child also ends if we are killed outright.
        preexec_fn=(lambda: prctl(_PR_SET_PDEATHSIG, signal.SIGTERM)) if prctl else None,  # noqa: PLW1509
    )
    try:
        yield process
    finally:
        process.terminate()
        try:
            process.wait(_STOP_SECONDS)
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()


def redis_program() -> str | None:
    return shutil.which("redis-server") or shutil.which("valkey-server")


@contextmanager
def local_broker() -> Iterator[tuple[str, Process | None]]:
    """Starts a private Redis where one is wanted and can be had. Yields the broker in words, and its process."""
    private_url_file().unlink(missing_ok=True)
    program = redis_program()
    if os.environ.get("CELERY_BROKER_URL"):
        yield "the broker at CELERY_BROKER_URL", None
    elif program is None:
        yield "a SQLite broker", None
    else:
        with _private_redis(program) as process:
            yield f"a private {os.path.basename(program)}", process


@contextmanager
def _private_redis(program: str) -> Iterator[Process]:
    """It keeps nothing on disk: workers find queued runs in the database by themselves."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    password = secrets.token_hex(16)
    config, log = settings.ROLLYARD_HOME / "redis.conf", settings.ROLLYARD_HOME / "redis.log"
    for secret_file in (config, private_url_file()):
        secret_file.touch(mode=0o600)
    config.write_text(f'bind 127.0.0.1\nport {port}\nrequirepass {password}\nsave ""\nmaxmemory-policy noeviction\n')
    private_url_file().write_text(f"redis://:{password}@127.0.0.1:{port}/0")
    try:
        command = [program, str(config), "--dir", str(settings.ROLLYARD_HOME), "--logfile", str(log)]
        with child_process(command, child_environment.listed()) as process:
            deadline = time.monotonic() + _REDIS_START_SECONDS
            while not _listening(port):
                if process.poll() is not None or time.monotonic() > deadline:
                    raise ServiceFailed(f"{program} did not start. Its log is {log}.")
                time.sleep(0.02)
            yield process
    finally:
        private_url_file().unlink(missing_ok=True)
        config.unlink()


def _listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
