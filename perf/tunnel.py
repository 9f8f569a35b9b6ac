"""Compares `rollyard.evaluate` on a host that accepts no connections with a direct connection to the same policy.

    python -m perf.tunnel [--benchmark NAME] [--episodes N] [--chunk N] [--no-cameras] [--rounds N]

Two workers on other hosts do the episodes. It needs what perf.lab needs, and exits with 1 if a target is missed.
"""

import argparse
import statistics
import subprocess
import sys
import time
from dataclasses import dataclass
from typing import Any

from perf.lab import HOSTS, ROOT, SILENT_SECONDS, SITE, Lab, lab, lacking, until
from perf.site import exit_by

_PORT = 8001
# Each action depends on all the pixels and states so far, so one lost or repeated message would change the episode.
_POLICY = """
import zlib, numpy as np, rollyard

class Chaotic:
    cameras, repeatable, connections = {cameras}, True, 2

    def reset(self):
        self.memory = 0

    def act(self, obs):
        for array in (obs["state"], *obs["images"].values()):
            self.memory = zlib.crc32(array, self.memory)
        return np.random.default_rng(self.memory).uniform(-0.3, 0.3, {shape})

"""


@dataclass(frozen=True)
class Outcome:
    episodes: list[str]  # each one's place, outcome and the hash of its contents
    workers: int
    steps_per_second: float


class Comparison:
    def __init__(self, site: Lab, params: dict[str, Any], chunk: int, *, cameras: bool = True) -> None:
        self._site, self._params = site, params
        action_size = 2 if params["benchmark"].startswith("toy/") else 4
        self._policy = _POLICY.format(cameras=None if cameras else (), shape=(chunk, action_size))
        site.rollyard("web", "allow", "host", HOSTS["client"])

    def direct(self) -> Outcome:
        with self._client(f"rollyard.serve(Chaotic, host='{HOSTS['client']}', port={_PORT}, api_key='k')") as server:
            try:
                assert server.stdout is not None
                fields = {"name": f"direct-{server.pid}", "url": server.stdout.readline().strip(), "api_key": "k"}
                run = self._site.launch("evaluate", policy=self._site.api("servers", fields)["name"], **self._params)
                while self._status(run) in ("queued", "running"):
                    time.sleep(1)  # asking often would take processor time from the direct run alone
            finally:
                server.kill()
        return self._outcome(run)

    def tunnelled(self, *, cut: bool = False) -> Outcome:
        """A cut drops every packet for longer than the site waits. The speed is then that of the episodes after it."""
        site, before = self._site, 0
        run = int(site.sql("SELECT coalesce(max(id), 0) FROM jobs_run")[0]) + 1
        site.admit_connections("client", admit=False)
        try:
            with self._client(f"rollyard.evaluate(Chaotic, **{self._params!r})") as client:
                if cut:
                    until(lambda: self._done(run) >= 4)
                    site.set_link("client", "down")
                    until(lambda: site.sql("SELECT count(*) FROM jobs_tunnel WHERE connected") == ["0"])
                    time.sleep(SILENT_SECONDS / 2)
                    before = self._done(run)
                    site.set_link("client", "up")
                if client.wait(900):
                    raise RuntimeError("The client failed")
        finally:
            site.admit_connections("client", admit=True)
        return self._outcome(run, before)

    def _client(self, call: str) -> subprocess.Popen[str]:
        environment = {"PYTHONPATH": str(ROOT / "client"), "ROLLYARD_URL": SITE, "ROLLYARD_TOKEN": self._site.token}
        command = self._site.on("client", sys.executable, "-c", self._policy + call)
        environment |= {"PATH": self._site.environment["PATH"], "OMP_NUM_THREADS": "1"}
        return subprocess.Popen(command, env=environment, cwd="/", stdout=subprocess.PIPE, text=True)

    def _status(self, run: int) -> str:
        return self._site.sql(f"SELECT status FROM jobs_run WHERE id = {run}")[0]

    def _done(self, run: int) -> int:
        return int(self._site.sql(f"SELECT count(*) FROM jobs_episode WHERE run_id = {run}")[0])

    def _outcome(self, run: int, skipped: int = 0) -> Outcome:
        """The speed is measured from the moment at which both workers have finished an episode."""
        if (status := self._status(run)) != "succeeded":
            raise RuntimeError(f"Run {run} {status}: {self._site.api(f'runs/{run}')['error']}")
        query = (
            "SELECT split_part(holder, '/', 1), extract(epoch FROM created_at), steps, task, index, outcome, "
            "content_hash FROM jobs_episode JOIN jobs_workitem i ON i.id = item_id "
            f"WHERE i.run_id = {run} ORDER BY created_at"
        )
        rows = [line.split("|") for line in self._site.sql(query)]
        hosts = [row[0] for row in rows[skipped:]]
        timed = rows[skipped + max(map(hosts.index, hosts)) :]
        speed = sum(int(row[2]) for row in timed[1:]) / (float(timed[-1][1]) - float(timed[0][1]))
        return Outcome(sorted(" ".join(row[2:]) for row in rows), len({row[0] for row in rows}), speed)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--benchmark", default="metaworld/reach")
    parser.add_argument("--episodes", type=int, default=40)
    parser.add_argument("--chunk", type=int, default=8, help="actions that the policy returns at a time")
    parser.add_argument("--no-cameras", action="store_true")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    if absent := lacking():
        sys.exit(f"This needs {', '.join(absent)}.")
    rounds = []
    with lab() as site:
        params = {"benchmark": args.benchmark, "episodes": args.episodes, "max_steps": 100}
        comparison = Comparison(site, params, args.chunk, cameras=not args.no_cameras)
        for _ in range(args.rounds):
            # The direct run stands between the two that it is compared with, since the machine's speed drifts.
            rounds.append((comparison.tunnelled(), comparison.direct(), comparison.tunnelled(cut=True)))
            print("tunnel, direct, after a cut:", *(f"{each.steps_per_second:.0f}" for each in rounds[-1]), "steps/s")
    targets = {"the same episodes in every run": len({tuple(each.episodes) for runs in rounds for each in runs}) == 1}
    for title, place in (("through the tunnel", 0), ("after a cut", 2)):
        shares = [runs[place].steps_per_second / runs[1].steps_per_second for runs in rounds]
        print(f"{title}: {statistics.median(shares):.0%} of direct, from {min(shares):.0%} to {max(shares):.0%}")
        targets[f"90% of the direct speed {title}"] = statistics.median(shares) >= 0.9
    exit_by(targets)


if __name__ == "__main__":
    main()
