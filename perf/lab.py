"""A lab on one machine: PostgreSQL, Redis and an S3 server, a web host and two worker hosts.

Each host has a network namespace, a host name and a home of its own, so they share nothing but the three services.
All of it lies behind a bridge in one more namespace, and no packet can leave. It needs root, iproute2, PostgreSQL,
Redis and SeaweedFS's `weed`; ROLLYARD_LAB_PROGRAMS names a folder to look in before PATH.
"""

import json
import os
import pwd
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from glob import glob
from pathlib import Path
from typing import Any, TypeVar

import psutil

ROOT = Path(__file__).resolve().parent.parent
HOSTS = {"services": "10.77.0.1", "web": "10.77.0.2", "worker-1": "10.77.0.3", "worker-2": "10.77.0.4"}
HOSTS["client"] = "10.77.0.5"  # a member's own machine, where nothing of the site runs
WORKERS = ("worker-1", "worker-2")
SILENT_SECONDS = 4
SITE = f"http://{HOSTS['web']}:8000"

Found = TypeVar("Found")


def program(name: str) -> str | None:
    folders = [os.environ.get("ROLLYARD_LAB_PROGRAMS", ""), *glob("/usr/lib/postgresql/*/bin"), os.environ["PATH"]]
    return shutil.which(name, path=os.pathsep.join(filter(None, folders)))


def lacking() -> list[str]:
    """What this machine would need to hold a lab."""
    absent = [name for name in ("ip", "unshare", "postgres", "redis-server", "weed", "curl") if not program(name)]
    allowed = not absent and subprocess.run(["unshare", "--net", "true"], check=False).returncode == 0
    return absent or ["the right to make namespaces"] * (not allowed)


def until(condition: Callable[[], Found], seconds: float = 120) -> Found:
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"Waited {seconds:g} s in vain")
        time.sleep(0.2)
    return found


class Lab:
    def __init__(self, folder: Path) -> None:
        self.folder, self.processes, self.token = folder, dict[str, subprocess.Popen[bytes]](), ""
        self._prefix, services = f"ry{uuid.uuid4().hex[:6]}", HOSTS["services"]
        self.environment = {
            **{name: value for name, value in os.environ.items() if "proxy" not in name.lower()},
            "PYTHONPATH": os.pathsep.join(
                [str(ROOT), str(ROOT / "client"), str(ROOT / "tests/plugin")]
            ),  # with the toy simulator
            "DATABASE_URL": f"postgres://postgres@{services}/postgres",
            "CELERY_BROKER_URL": f"redis://{services}/0",
            "ROLLYARD_STORAGE": "s3://rollyard/lab",
            "ROLLYARD_URL": SITE,
            "ROLLYARD_SECRET_KEY": uuid.uuid4().hex * 2,
            "ROLLYARD_SILENT_SECONDS": str(SILENT_SECONDS),
            "AWS_ENDPOINT_URL": f"http://{services}:8333",
            "AWS_ACCESS_KEY_ID": "lab",
            "AWS_SECRET_ACCESS_KEY": uuid.uuid4().hex,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
        }

    def on(self, host: str, *command: str) -> list[str]:
        hidden = "".join(f"mount -t tmpfs none {self.folder / other} && " for other in HOSTS if other != host)
        named = ["unshare", "--uts", "--mount", "sh", "-c", f'{hidden}hostname {host} && exec "$@"', "sh"]
        return ["ip", "netns", "exec", f"{self._prefix}-{host}", *named, *command]

    def rollyard(self, host: str, *arguments: str) -> str:
        command = self.on(host, sys.executable, "-m", "webapp.cli", *arguments)
        return subprocess.check_output(command, env=self._environment(host), text=True, cwd=self.folder).strip()

    def start(self, name: str) -> None:
        services, python = HOSTS["services"], [sys.executable, "-m", "webapp.cli"]
        weed = ["server", "-s3", f"-ip={services}", "-dir=weed", "-volume.max=40", "-master.volumeSizeLimitMB=256"]
        weed.append("-master.telemetry=false")
        host, command = {
            "postgres": ("services", self._unprivileged("postgres", "-D", "pg", "-h", services, "-k", "", "-F")),
            "redis": ("services", [str(program("redis-server")), "--save", "", "--protected-mode", "no"]),
            "s3": ("services", [str(program("weed")), *weed]),
            "web": ("web", [*python, "web", "--host", HOSTS["web"]]),
            **{each: (each, [*python, "worker", "--name", each, "--slots", "1"]) for each in WORKERS},
        }[name]
        with (self.folder / f"{name}.log").open("ab") as log:
            self.processes[name] = subprocess.Popen(
                self.on(host, *command), env=self._environment(host), stdout=log, stderr=log, cwd=self.folder
            )

    def kill(self, name: str, how: signal.Signals = signal.SIGKILL) -> None:
        self.processes[name].send_signal(how)
        self.processes[name].wait()

    def below(self, name: str, word: str) -> list[psutil.Process]:
        """Those of its descendants whose command line has this word."""
        found = []
        with suppress(psutil.NoSuchProcess):
            for each in psutil.Process(self.processes[name].pid).children(recursive=True):
                with suppress(psutil.NoSuchProcess):
                    found += [each] * (word in each.cmdline())
        return found

    def admit_connections(self, host: str, *, admit: bool) -> None:
        """Without them, the host's only packets are those to the web host's port, so nothing can connect to it."""
        action = "delete" if admit else "add"
        self._ip(
            host, "rule", action, "pref", "1", "to", HOSTS["web"], "ipproto", "tcp", "dport", "8000", "table", "main"
        )
        self._ip(host, "rule", action, "pref", "2", "blackhole")

    def set_link(self, host: str, state: str) -> None:
        """`down` drops its packets at the bridge, as a pulled cable would."""
        self._ip("services", "link", "set", host, state)

    def fetch(self, path: str, body: Any = None, *more: str) -> bytes:
        """From the services' side of the network. Tries again while the web host or the database is away."""
        posted = [] if body is None else ["--json", json.dumps(body)]
        patient = ["--retry", "40", "--retry-delay", "1", "--retry-connrefused", *["--retry-all-errors"] * (not posted)]
        curl = ["curl", "-fsS", "-m", "30", *patient, "-H", f"Authorization: Bearer {self.token}", *posted, *more]
        command = self.on("services", *curl, SITE + path)
        return subprocess.check_output(command, env=self.environment, stderr=subprocess.DEVNULL)

    def api(self, path: str, body: Any = None) -> Any:
        return json.loads(self.fetch(f"/api/v1/{path}", body))

    def launch(self, kind: str, **params: Any) -> int:
        return self.api("runs", {"kind": kind, "params": params})["id"]

    def ended(self, run: int, seconds: float = 300) -> Any:
        return until(lambda: (now := self.api(f"runs/{run}"))["status"] not in ("queued", "running") and now, seconds)

    def sql(self, query: str) -> list[str]:
        command = [str(program("psql")), "-At", self.environment["DATABASE_URL"], "-c", query]
        return subprocess.check_output(self.on("services", *command), text=True, stderr=subprocess.DEVNULL).splitlines()

    def database_answers(self) -> bool:
        ready = self.on("services", str(program("pg_isready")), "-q", "-h", HOSTS["services"], "-U", "postgres")
        return subprocess.run(ready, check=False).returncode == 0

    def build(self, undo: ExitStack) -> None:
        for host in HOSTS:
            (self.folder / host).mkdir()
            subprocess.run(["ip", "netns", "add", name := f"{self._prefix}-{host}"], check=True)
            undo.callback(self._remove, name)
            self._ip(host, "link", "set", "lo", "up")
            if host == "services":
                self._ip(host, "link", "add", "eth0", "type", "bridge")
            else:
                self._ip("services", "link", "add", host, "type", "veth", "peer", "eth0", "netns", name)
                self._ip("services", "link", "set", host, "master", "eth0", "up")
            self._ip(host, "address", "add", f"{HOSTS[host]}/24", "dev", "eth0")
            self._ip(host, "link", "set", "eth0", "up")
        for worker in WORKERS:  # a small disk, which a fault can fill
            (scratch := self.folder / worker / "scratch").mkdir(parents=True)
            subprocess.run(["mount", "-t", "tmpfs", "-o", "size=128m", "tmpfs", scratch], check=True)
            undo.callback(subprocess.check_call, ["umount", "--lazy", str(scratch)])
        for name in ("weed", "pg"):
            (self.folder / name).mkdir()
        self.folder.chmod(0o755)
        shutil.chown(self.folder / "pg", "nobody")
        setup = self._unprivileged("initdb", "-D", "pg", "-U", "postgres", "-A", "trust", "-E", "UTF8", "--no-sync")
        subprocess.run(setup, check=True, cwd=self.folder, stdout=subprocess.DEVNULL)
        with (self.folder / "pg/pg_hba.conf").open("a") as rules:
            rules.write(f"host all all {HOSTS['services']}/24 trust\n")
        for name in ("s3", "postgres", "redis"):
            self.start(name)
        make_bucket = self.on(
            "services", sys.executable, "-c", "import boto3; boto3.client('s3').create_bucket(Bucket='rollyard')"
        )
        until(
            lambda: subprocess.run(make_bucket, env=self.environment, capture_output=True, check=False).returncode == 0
        )
        for name in ("web", *WORKERS):  # all at once, on an empty database
            self.start(name)
        self.token = self.rollyard("web", "token", "ada")
        until(lambda: self.api("workers")["count"] == len(WORKERS))

    def _environment(self, host: str) -> dict[str, str]:
        return self.environment | {"ROLLYARD_HOME": str(self.folder / host)}

    def _ip(self, host: str, *arguments: str) -> None:
        subprocess.run(["ip", "-n", f"{self._prefix}-{host}", *arguments], check=True)

    def _unprivileged(self, name: str, *arguments: str) -> Sequence[str]:
        """PostgreSQL refuses to run as root."""
        nobody = pwd.getpwnam("nobody")
        user = [f"--reuid={nobody.pw_uid}", f"--regid={nobody.pw_gid}", "--clear-groups"]
        return ["setpriv", *user, str(program(name)), *arguments]

    def _remove(self, namespace: str) -> None:
        for pid in subprocess.check_output(["ip", "netns", "pids", namespace], text=True).split():
            with suppress(ProcessLookupError):
                os.kill(int(pid), signal.SIGKILL)
        subprocess.run(["ip", "netns", "delete", namespace], check=True)


@contextmanager
def lab(keep: str | None = None) -> Iterator[Lab]:
    with ExitStack() as undo:
        folder = keep or undo.enter_context(
            tempfile.TemporaryDirectory(prefix="rollyard-lab-", ignore_cleanup_errors=True)
        )
        Path(folder).mkdir(exist_ok=True)
        built = Lab(Path(folder).resolve())
        undo.callback(lambda: [each.wait() for each in built.processes.values()])
        built.build(undo)
        yield built
