"""Measures evaluation on Meta-World: `python -m perf.rollouts overhead`, `workers` or `launch`.

In a kept home, the checkpoint is used again. Exits with 1 if a target is missed.
"""

import json
import os
import sqlite3
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from jobs.processes.servers import KEEP_BUFFERS, ONE_THREAD
from perf.correction import make
from perf.offline import cores, pinned
from perf.site import ROLLYARD, Site, arguments_parser, exit_by, running
from simulators import gl

BENCHMARK, POLICY, EPISODES, ROUNDS, LAUNCHES = "metaworld/pick-place", "picker", 100, 5, 5

Timings = Sequence[Sequence[float]]  # (steps, the time of its end) for each episode


def pace(*rounds: Timings) -> float:
    """Steps a second, from the end of each round's first episode on."""
    ordered = [sorted(timings, key=lambda each: each[1]) for timings in rounds]
    steps = sum(steps for timings in ordered for steps, _ in timings[1:])
    return steps / sum(timings[-1][1] - timings[0][1] for timings in ordered)


def lengths(*rounds: Timings) -> list[float]:
    return [steps for timings in rounds for steps, _ in timings]


def bare(on: Sequence[int], *arguments: object) -> Timings:
    command = [*pinned(*on), sys.executable, "-m", "perf.bare_loop", *map(str, arguments)]
    return json.loads(subprocess.check_output(command, env=os.environ | ONE_THREAD | KEEP_BUFFERS))


def read(home: str, query: str, *values: object) -> list[Any]:
    with closing(sqlite3.connect(Path(home, "rollyard.sqlite3"))) as database:
        return database.execute(query, values).fetchall()


def evaluate(site: Site, home: str, **params: Any) -> Timings:
    """In the order of the episodes. It watches the database, since polling the API would take a share of the cores."""
    run = site.launch("evaluate", benchmark=BENCHMARK, **params)
    while (status := read(home, "SELECT status FROM jobs_run WHERE id = ?", run)[0][0]) in ("queued", "running"):
        time.sleep(0.5)
    if status != "succeeded":
        sys.exit(site.get(f"runs/{run}")["error"])
    rows = read(home, 'SELECT steps, created_at FROM jobs_episode WHERE run_id = ? ORDER BY "index"', run)
    return [(steps, datetime.fromisoformat(ended).replace(tzinfo=UTC).timestamp()) for steps, ended in rows]


@contextmanager
def site_on(home: str, on: Sequence[int]) -> Iterator[Site]:
    """With one slot."""
    with running(home, "--slots", "1", before=pinned(*on)) as site:
        site.wait_for_workers(1)
        yield site


def train(home: str) -> Path:
    with running(home) as site:
        make(site, "collect", "picking", benchmark=BENCHMARK, episodes=100)
        make(site, "train", POLICY, dataset="picking", steps=900)
        site.wait()
    return Path(home, "storage", read(home, "SELECT path FROM jobs_checkpoint WHERE name = ?", POLICY)[0][0])


def overhead(home: str) -> dict[str, bool]:
    checkpoint, targets = train(home), {}
    for on in (cores()[:2], cores()[:1]):
        ours, theirs = [], []
        with site_on(home, on) as site:
            for seed in range(ROUNDS):  # in turns, because a virtual machine's speed drifts
                ours.append(evaluate(site, home, policy=POLICY, episodes=EPISODES // ROUNDS, seed=seed))
                theirs.append(bare(on, checkpoint, EPISODES // ROUNDS, seed))
        share, each = (
            pace(*ours) / pace(*theirs),
            [f"{pace(a) / pace(b):.0%}" for a, b in zip(ours, theirs, strict=True)],
        )
        print(f"On {len(on)} core(s): {pace(*ours):.0f} steps/s, the bare loop {pace(*theirs):.0f}: {share:.0%}", each)
        targets[f"85% on {len(on)} core(s)"] = share >= 0.85
        targets[f"the same episodes on {len(on)} core(s)"] = lengths(*ours) == lengths(*theirs)
    return targets


def workers(home: str) -> dict[str, bool]:
    """Each worker has a core of its own, as a host would."""
    train(home)
    with site_on(home, cores()[:1]) as site, ExitStack() as undo:
        one = evaluate(site, home, policy=POLICY, episodes=EPISODES)
        command = [*pinned(cores()[1]), *ROLLYARD, "worker", "--slots", "1"]
        second = undo.enter_context(subprocess.Popen(command, env=os.environ | {"ROLLYARD_HOME": home}))
        undo.callback(second.terminate)
        site.wait_for_workers(2)
        two = evaluate(site, home, policy=POLICY, episodes=EPISODES)
    print(f"Two workers make {pace(two):.0f} steps/s, and one {pace(one):.0f}: {pace(two) / pace(one):.2f}×")
    return {"1.8×": pace(two) >= 1.8 * pace(one), "the same episodes": lengths(one) == lengths(two)}


def launch(home: str) -> dict[str, bool]:
    """Until an episode of one step is in the database, which is a little after that step."""
    ours, theirs = [], []
    with site_on(home, cores()[:2]) as site:
        for _ in range(LAUNCHES):
            time.sleep(3)
            began = time.time()
            ours.append(evaluate(site, home, policy="expert", episodes=1, max_steps=1)[0][1] - began)
    for _ in range(LAUNCHES):
        began = time.time()
        theirs.append(bare(cores()[:2])[0][1] - began)
    print(f"Launch to first step: median {statistics.median(ours):.2f} s, at most {max(ours):.2f} s")
    print(f"A bare script: median {statistics.median(theirs):.2f} s")
    return {"under 3 s": max(ours) < 3}


def main() -> None:
    measures = {each.__name__: each for each in (overhead, workers, launch)}
    parser = arguments_parser(__doc__)
    parser.add_argument("measure", choices=measures)
    args = parser.parse_args()
    gl.ensure_backend()
    with tempfile.TemporaryDirectory() as scratch:
        exit_by(measures[args.measure](args.keep or scratch))


if __name__ == "__main__":
    main()
