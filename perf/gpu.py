"""Checks the whole GPU path on this host's first GPU, with no database, broker or network: `python -m perf.gpu`.

It prints a line for each check, and exits with status 1 if any has failed. With `--cpu` it takes the same steps on
small models, which shows only that the checks work. perf/requirements-gpu.txt says how to run it in a bare image.
"""

import argparse
import os
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from jobs.processes import hardware
from jobs.processes.process import Process
from rollyard.devices import GPUS_VARIABLE

_TITLES = {
    "rendering": "Rendering",
    "training": "Training {} in bfloat16",
    "ratio": "GRPO ratio of {}",
    "repeating": "Repeatable serving of {}",
    "batching": "Batching of {}",
}


@dataclass(frozen=True)
class Check:
    name: str  # of a function in perf.gpu_checks
    preset: str = ""

    @property
    def title(self) -> str:
        return _TITLES[self.name].format(self.preset)


@dataclass(frozen=True)
class Result:
    check: Check
    passed: bool
    seconds: float
    found: str

    def __str__(self) -> str:
        return f"{'ok' if self.passed else 'FAILED':6}  {self.check.title:28} {self.seconds:4.0f} s  {self.found}"


def stages(flow: str) -> list[tuple[float, list[Check]]]:
    """Checks that run side by side, with the share of the time by which they must have ended.

    So one that hangs leaves time for the later ones. Those that measure a speed run alone.
    """
    return [
        (0.08, [Check("rendering")]),
        (0.18, [Check("training", "act")]),
        (0.45, [Check("training", flow)]),
        (0.78, [Check(name, preset) for name in ("ratio", "repeating") for preset in (flow, "act")]),
        (1.0, [Check("batching", flow)]),
    ]


def run(check: Check, scratch: Path, deadline: float) -> Result:
    if check.preset and check.name != "training" and not (scratch / check.preset / "checkpoint").exists():
        return Result(check, False, 0, f"Not run, because the training of {check.preset} left no checkpoint.")
    command, began = (
        [sys.executable, "-u", "-m", "perf.gpu_checks", check.name, check.preset, str(scratch)],
        time.monotonic(),
    )
    with Process(command, os.environ, output="replies") as process:
        while True:
            ended = process.ends_within(0.2)
            for line in [*process.replies.rest(), *process.log.rest()]:
                print(f"[{check.title}] {line}", file=sys.stderr)
            if ended or time.monotonic() > deadline:
                break
        said = process.replies.last if process.returncode == 0 else process.log.last
        if not ended:
            found = "It ran out of time. Allow more with --minutes."
        else:
            found = said[-1] if said and process.returncode >= 0 else f"It {process.ending}."
        return Result(check, process.returncode == 0, time.monotonic() - began, found)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cpu", action="store_true", help="rehearse without a GPU")
    parser.add_argument("--minutes", type=float, default=9, help="the time that all checks together may take")
    args, began = parser.parse_args(), time.monotonic()
    if args.cpu:
        heading = "A rehearsal on the CPU. None of these figures is a GPU's."
        os.environ |= {"CUDA_VISIBLE_DEVICES": "", "JAX_PLATFORMS": "cpu", GPUS_VARIABLE: "0"}
    elif gpus := hardware.find_gpus()[:1]:
        heading = f"{gpus[0]['name']}, with {gpus[0]['megabytes'] / 1024:.0f} GB"
        os.environ |= hardware.environment_for(gpus)
        os.environ |= {GPUS_VARIABLE: "1", "MUJOCO_GL": "egl", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    else:
        parser.error("this host has no NVIDIA GPU. To rehearse the checks without one, add --cpu")
    results: list[Result] = []
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(4) as threads:
        for share, checks in stages("tiny" if args.cpu else "base"):
            print(f"Checking: {', '.join(check.title for check in checks)}", file=sys.stderr)
            results += threads.map(
                partial(run, scratch=Path(scratch), deadline=began + 60 * args.minutes * share), checks
            )
    passed = sum(result.passed for result in results)
    print(
        "",
        heading,
        *results,
        f"{passed} of {len(results)} checks passed in {time.monotonic() - began:.0f} s.",
        sep="\n",
    )
    sys.exit(passed < len(results))


if __name__ == "__main__":
    main()
