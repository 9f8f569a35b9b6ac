"""The child processes of `rollyard up`."""

import os
import secrets
import shutil
import socket
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

from django.conf import settings

from jobs.processes import child_environment
from jobs.processes.process import Process
from jobs.queue.broker import private_url_file

_STOP_SECONDS = 30  # a worker's trainings have 20 s to save
_REDIS_START_SECONDS = 20


class ServiceFailed(RuntimeError):
    pass


def service(command: Sequence[str], environment: Mapping[str, str]) -> Process:
    return Process(command, environment, output="terminal", grace_seconds=_STOP_SECONDS)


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
        with service(command, child_environment.listed()) as process:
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
