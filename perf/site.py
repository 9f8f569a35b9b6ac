"""A Rollyard in a home of its own, driven through its API as a user's script would."""

import argparse
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

ROLLYARD = [sys.executable, "-m", "webapp.cli"]


class Site:
    def __init__(self, link: str, token: str, began: float) -> None:
        self.link, self.address, self.token, self._began = link, link.partition("/sign-in")[0], token, began
        self._opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        self._headers = {"Authorization": f"Bearer {token}", "Content-Type": "application/json"}
        self.ended: dict[int, float] = {}  # run → seconds since the start

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._began

    def fetch(self, path: str, body: Any = None) -> bytes:
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(self.address + path, data, self._headers)
        try:
            with self._opener.open(request, timeout=60) as reply:
                return reply.read()
        except urllib.error.HTTPError as error:
            error.add_note(error.read().decode(errors="replace")[:1000])
            raise

    def get(self, path: str) -> Any:
        return json.loads(self.fetch(f"/api/v1/{path}"))

    def launch(self, kind: str, **params: Any) -> int:
        return json.loads(self.fetch("/api/v1/runs", {"kind": kind, "params": params}))["id"]

    def wait(self) -> None:
        """Until no run is active. Prints each as it ends."""
        while True:
            runs = self.get("runs")["items"]
            for run in runs:
                if run["status"] not in ("queued", "running") and run["id"] not in self.ended:
                    self.ended[run["id"]] = self.seconds
                    print(f"{self.seconds:5.0f} s  {run['title']}: {run['status']} {run['error'] or ''}", flush=True)
            if len(self.ended) == len(runs):
                return
            time.sleep(2)

    def wait_for_workers(self, count: int) -> None:
        while self.get("workers")["count"] < count:
            time.sleep(0.5)
        time.sleep(2)  # a worker reports before it listens

    def print_board(self, benchmark: str) -> list[dict[str, Any]]:
        rows = self.get(f"leaderboard?benchmark={benchmark}")["groups"][0]["rows"]
        for row in rows:
            low, high = row["interval"]
            tasks = ", ".join(f"{task} {rate:.0%}" for task, rate in row["tasks"].items())
            print(f"{row['policy']:<20} {row['successes']}/{row['episodes']} ({low:.0%} to {high:.0%})  {tasks}")
        return rows


def arguments_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--keep", metavar="FOLDER", help="use this new folder as the home, and leave it behind")
    return parser


def home_argument(description: str | None) -> str | None:
    return arguments_parser(description).parse_args().keep


@contextmanager
def running(home: str | None, *arguments: str, before: Sequence[str] = ()) -> Iterator[Site]:
    """The clock starts when `rollyard up` is started."""
    with tempfile.TemporaryDirectory() as scratch:
        environment = {**os.environ, "ROLLYARD_HOME": home or scratch}
        began = time.monotonic()
        command = [*before, *ROLLYARD, "up", "--port", "0", *arguments]
        with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as server:
            try:
                links = (re.search(r"http://[\d.:]+/sign-in/\S+", line) for line in server.stdout or ())
                link = next(found for found in links if found)[0]
                asking = [*ROLLYARD, "token", "perf", "--role", "administrator"]  # members may name no model or path
                token = subprocess.check_output(asking, env=environment, text=True).strip()
                yield Site(link, token, began)
            finally:
                server.send_signal(signal.SIGINT)
                server.communicate()


def exit_by(targets: dict[str, bool]) -> None:
    for target, met in targets.items():
        print(f"{'met   ' if met else 'MISSED'} {target}")
    sys.exit(0 if all(targets.values()) else 1)
