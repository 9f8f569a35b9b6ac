"""Times the demo in a fresh home: `python -m perf.demo`. Run it on a quiet machine.

Exits with 1 if a target is missed. The clock starts when `rollyard up --demo` is started.
"""

import argparse
import io
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
import urllib.request
from typing import Any

import av

ROLLYARD = [sys.executable, "-m", "webapp.cli"]
GIVE_UP_SECONDS = 1800


class Api:
    def __init__(self, address: str, token: str) -> None:
        self._address = address
        self._opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        self._opener.addheaders = [("Authorization", f"Bearer {token}")]

    def fetch(self, path: str) -> bytes:
        with self._opener.open(self._address + path, timeout=60) as response:
            return response.read()

    def get(self, path: str) -> Any:
        return json.loads(self.fetch(f"/api/v1/{path}"))


def watch(api: Api, began: float) -> bool:
    first_video = None
    ended: dict[int, float] = {}
    while time.monotonic() - began < GIVE_UP_SECONDS:
        if first_video is None and (episodes := api.get("episodes?limit=1")["items"]):
            with av.open(io.BytesIO(api.fetch(episodes[0]["video_url"])), "r") as video:
                next(video.decode(video=0))
            first_video = time.monotonic() - began
            print(f"{first_video:5.0f} s  first playable video")
        runs = api.get("runs")["items"]
        for run in runs:
            if run["status"] not in ("queued", "running") and run["id"] not in ended:
                ended[run["id"]] = time.monotonic() - began
                print(f"{ended[run['id']]:5.0f} s  {run['title']}: {run['status']} {run['error'] or ''}", flush=True)
        if len(ended) == len(runs):
            break
        time.sleep(0.5 if first_video is None else 2)
    rows = api.get("leaderboard?benchmark=metaworld/demo")["groups"][0]["rows"]
    for row in rows:
        tasks = ", ".join(f"{task} {rate:.0%}" for task, rate in row["tasks"].items())
        print(f"{row['policy']:<18} {row['successes']}/{row['episodes']}  {tasks}")
    trained = [row for row in rows if row["policy"] not in ("expert", "zero") and not row["partial"]]
    best = max(trained, key=lambda row: row["value"])
    targets = {
        "a video within 60 s": first_video is not None and first_video <= 60,
        "four full rows within 600 s": len(trained) == 2 and len(rows) == 4 and max(ended.values()) <= 600,
        "75% overall": best["value"] >= 0.75,
        "50% on pick-place": best["tasks"]["pick-place"] >= 0.5,
    }
    for target, met in targets.items():
        print(f"{'met   ' if met else 'MISSED'} {target}")
    return all(targets.values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--keep", metavar="FOLDER", help="use this new folder as the home, and leave it behind")
    keep = parser.parse_args().keep
    with tempfile.TemporaryDirectory() as scratch:
        environment = {**os.environ, "ROLLYARD_HOME": keep or scratch}
        began = time.monotonic()
        command = [*ROLLYARD, "up", "--demo", "--port", "0"]
        with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as server:
            try:
                links = (re.search(r"http://[\d.:]+", line) for line in server.stdout or ())
                address = next(link for link in links if link)[0]
                token = subprocess.check_output([*ROLLYARD, "token", "perf"], env=environment, text=True).strip()
                met = watch(Api(address, token), began)
            finally:
                server.send_signal(signal.SIGINT)
                server.communicate()
    sys.exit(0 if met else 1)


if __name__ == "__main__":
    main()
