"""Imports some data and ten times as much, in each format: `python -m perf.importing`. Run it on a quiet machine.

Exits with 1 if the time grows more than twelvefold, or a process takes 1 GB.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import h5py
import numpy as np

from perf.site import ROLLYARD, exit_by

EPISODES, STEPS, PIXELS = 15, 100, 128  # with two cameras; ten times this is 1.5 GB of pixels
FORMATS = ("hdf5", "lerobot", "rlds")
# A child's peak memory starts from its parent's, so a small process stands between.
_MEASURING = """import resource, subprocess, sys
subprocess.check_call(sys.argv[1:])
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"""


def write_demonstrations(path: Path, episodes: int) -> None:
    """A smooth picture that drifts, with a little sensor noise."""
    random = np.random.default_rng(0)
    slope = np.add.outer(np.arange(PIXELS), np.arange(PIXELS))[..., None] * [0.3, 0.5, 0.9]
    with h5py.File(path, "w") as file:
        for number in range(episodes):
            demo = file.create_group(f"data/demo_{number}")
            demo["actions"], demo["obs/state"] = random.normal(size=(2, STEPS, 7))
            for camera in ("front", "wrist"):
                drift = np.array([np.roll(slope, number + step, 1) for step in range(STEPS)], np.uint8)
                demo[f"obs/{camera}_image"] = drift + random.integers(3, size=drift.shape, dtype=np.uint8)


def launch(home: Path, *arguments: str, checkout: Path | None = None) -> tuple[float, float, dict[str, str]]:
    """(seconds, the largest process's peak memory in MB, the run's result)."""
    began, environment = time.monotonic(), {**os.environ, "ROLLYARD_HOME": str(home)}
    if checkout:  # its run process must import that checkout too
        environment["PYTHONPATH"] = str(checkout)
    with tempfile.TemporaryFile("w+") as output:
        command = [sys.executable, "-c", _MEASURING, *ROLLYARD, "launch", *arguments, "--inline"]
        status = subprocess.call(command, env=environment, cwd=checkout, stdout=output, stderr=subprocess.DEVNULL)
        output.seek(0)
        if status:
            sys.exit(f"{command} failed: {output.read()}")
        *_, run, kilobytes = output.readlines()
        return time.monotonic() - began, int(kilobytes) / 1024, json.loads(run)["result"]


def main() -> None:
    measured: dict[str, list[tuple[float, float]]] = {name: [] for name in FORMATS}
    for episodes in (EPISODES, 10 * EPISODES):
        with tempfile.TemporaryDirectory() as scratch:
            home, path = Path(scratch, "home"), str(Path(scratch, "demos.hdf5"))
            write_demonstrations(Path(path), episodes)
            subprocess.run(
                [*ROLLYARD, "token", "perf"],
                env={**os.environ, "ROLLYARD_HOME": str(home)},
                check=True,
                capture_output=True,
            )
            for name in FORMATS:
                if name != "hdf5":
                    path = launch(home, "export", "dataset=hdf5", f"format={name}", "frames=lossy")[2]["path"]
                seconds, megabytes, result = launch(home, "import", f"path={path}", f"name={name}")
                print(f"{name:<8} {result['frames']:>6} steps {seconds:6.1f} s {megabytes:5.0f} MB", flush=True)
                measured[name].append((seconds, megabytes))
    exit_by(
        {
            f"{name}: {large[0] / small[0]:.1f} times as long, in {large[1]:.0f} MB": large[0] <= 12 * small[0]
            and large[1] < 1000
            for name, (small, large) in measured.items()
        }
    )


if __name__ == "__main__":
    main()
