"""Injects faults at seeded random moments into runs on a lab of three hosts: `python -m perf.faults --faults 100`.

Each run must end with exactly the episodes of an undisturbed one. A run that fails must name its cause, and is retried.
Exits with 1 if an episode is lost, doubled or different, or a run is stuck. See perf/lab.py for what it needs.
"""

import io
import json
import random
import signal
import subprocess
import sys
import time
import zipfile
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from perf.lab import HOSTS, SILENT_SECONDS, WORKERS, Lab, lab, lacking, program, until
from perf.site import arguments_parser, exit_by

# The toy simulator's `slow` episodes take 0.4 s, so that faults land in them. The policy is a real checkpoint's.
EVALUATION = {"policy": "probe", "benchmark": "toy/slow"}
_CAUSES = ("Gave up on", "The disk is full", "no room to work", "was killed by")
_STUCK_SECONDS = 180


def _kill_below(word: str) -> Callable[[Lab, str], bool]:
    def kill(site: Lab, worker: str) -> bool:
        found = site.below(worker, word)
        for each in found:
            each.kill()
        return bool(found)

    return kill


def _restart(name: str | None, how: signal.Signals = signal.SIGKILL) -> Callable[[Lab, str], bool]:
    def restart(site: Lab, worker: str) -> bool:
        site.kill(name or worker, how)
        site.start(name or worker)
        return until(site.database_answers)

    return restart


def _redis(site: Lab, *command: str) -> str:
    client = [str(program("redis-cli")), "-h", HOSTS["services"], *command]
    return subprocess.run(site.on("services", *client), capture_output=True, text=True, check=False).stdout


def _send_twice(site: Lab, worker: str) -> bool:
    send = "dispatch.send(Run.objects.latest('pk').pk)"
    site.rollyard("web", "shell", "-v", "0", "-c", f"from jobs.queue import dispatch; {send}; {send}")
    return True


def _cut_off(site: Lab, worker: str) -> bool:
    site.set_link(worker, "down")
    time.sleep(SILENT_SECONDS + 3)  # long enough to lose its claim
    site.set_link(worker, "up")
    return True


def _fill_disk(site: Lab, worker: str) -> bool:
    """Its scratch folder is a small file system of its own."""
    filler = site.folder / worker / "scratch" / "filler"
    subprocess.run(["dd", "if=/dev/zero", f"of={filler}", "bs=4k", "count=100000"], capture_output=True, check=False)
    time.sleep(1.5)
    filler.unlink()
    return True


FAULTS: dict[str, Callable[[Lab, str], bool]] = {
    "kill a worker": _restart(None),
    "kill a run's process": _kill_below("jobs.worker.runner"),
    "kill a simulator": _kill_below("rollyard.env.server"),
    "kill a policy server": _kill_below("policies.serving.server"),
    "kill the web process": _restart("web"),
    "restart Redis": _restart("redis"),
    "flush Redis": lambda site, _: "OK" in _redis(site, "flushall"),
    "restart PostgreSQL": _restart("postgres", signal.SIGQUIT),  # at once, so that it recovers as from a crash
    "cut a worker off": _cut_off,
    "deliver a message twice": _send_twice,
    "fill the disk": _fill_disk,
}


@dataclass
class Findings:
    injected: Counter[str] = field(default_factory=Counter)
    runs: int = 0
    episodes: int = 0
    failures: list[str] = field(default_factory=list)  # each was retried
    problems: list[str] = field(default_factory=list)
    orphans: int = 0


def recorded(site: Lab, run: int) -> list[tuple[Any, ...]]:
    """From the run's download, so that each episode's files must be there too."""
    with zipfile.ZipFile(io.BytesIO(site.fetch(f"/runs/{run}/download"))) as archive:
        found = []
        for listed in json.loads(archive.read("manifest.json"))["episodes"]:
            folder = listed["folder"]
            files = (
                [archive.read(f"{folder}/{name}") for name in ("steps.parquet", "frames/front.mp4")] if folder else []
            )
            found.append((listed["index"], listed["outcome"], listed["start_hash"], *files))
    return sorted(found)


def prepare(site: Lab, backend: str = "act") -> None:
    site.launch("collect", benchmark="toy/point", episodes=6, name="points")
    trained = site.ended(site.launch("train", dataset="points", preset=backend, steps=5, name="probe"))
    if trained["status"] != "succeeded":
        raise RuntimeError(trained["error"])


def campaign(site: Lab, plan: Sequence[str], seed: int, episodes: int) -> Findings:
    draw, findings, waiting = random.Random(seed), Findings(), list(plan)
    site.ended(calm := site.launch("evaluate", **EVALUATION, episodes=episodes))
    expected = recorded(site, calm)
    while waiting:
        run, findings.runs = site.launch("evaluate", **EVALUATION, episodes=episodes), findings.runs + 1
        progress, moved_at = 0.0, time.monotonic()
        while (now := site.api(f"runs/{run}"))["status"] != "succeeded":
            if now["status"] == "failed":
                findings.failures.append(now["error"])
                if not any(cause in now["error"] for cause in _CAUSES):
                    findings.problems.append(f"Run {run} failed for an unexpected cause: {now['error']}")
                site.api(f"runs/{run}/retry", {})
            if now["progress"] > progress:
                progress, moved_at = now["progress"], time.monotonic()
                for _ in range(draw.choice([1, 1, 2])):  # only while it moves, or faults would be all that happens
                    time.sleep(draw.uniform(0, 0.8))
                    worker = draw.choice(WORKERS)
                    if waiting and site.processes[worker].poll() is None and FAULTS[waiting[0]](site, worker):
                        findings.injected[waiting.pop(0)] += 1
            elif time.monotonic() - moved_at > _STUCK_SECONDS:
                findings.problems.append(f"Run {run} is stuck at {progress:.0%}")
                return findings
            for each in ("web", *WORKERS):
                if site.processes[each].poll() is not None:  # it met a lost database while starting
                    site.start(each)
            time.sleep(0.2)
        until(site.database_answers)
        findings.orphans += len(site.rollyard("web", "tidy").splitlines())
        findings.episodes += len(found := recorded(site, run))
        if found != expected:
            findings.problems.append(
                f"Run {run} has other episodes: {[each[:2] for each in found if each not in expected]}"
            )
    return findings


def shuffled(count: int, seed: int) -> list[str]:
    plan = [list(FAULTS)[number % len(FAULTS)] for number in range(count)]
    random.Random(seed).shuffle(plan)
    return plan


def main() -> None:
    parser = arguments_parser(__doc__)
    parser.add_argument("--faults", type=int, default=110)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    if absent := lacking():
        sys.exit(f"This needs {', '.join(absent)}.")
    began = time.monotonic()
    with lab(args.keep) as site:
        prepare(site)
        findings = campaign(site, shuffled(args.faults, args.seed), args.seed, episodes=80)
    print(f"{findings.injected.total()} faults in {time.monotonic() - began:.0f} s: {dict(findings.injected)}")
    print(f"{findings.runs} runs, {findings.episodes} episodes, {findings.orphans} leftover folders tidied")
    print(
        f"{len(findings.failures)} times a run failed and was retried:",
        *findings.failures,
        *findings.problems,
        sep="\n  ",
    )
    exit_by({"no episode lost, doubled or changed, and no run stuck": not findings.problems})


if __name__ == "__main__":
    main()
