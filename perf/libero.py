"""Measures Rollyard against vla-eval 0.8.0 on LIBERO-Spatial: `python -m perf.libero`. It takes about ten minutes.

Each runs the same tasks on one core, in the same LIBERO with the same renderer, against a model that stands still.
Steps are timed at the model, from an episode's first call to its last. Whole runs are timed from the command's start
to its end. ROLLYARD_SIMULATORS names a folder that keeps the virtualenvs between runs.
"""

import argparse
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from jobs.catalog.virtualenvs import Installation
from jobs.processes.servers import KEEP_BUFFERS, ONE_THREAD, answers
from perf.idle_model import CHUNK
from perf.lab import ROOT, until
from perf.offline import cores, pinned
from perf.site import ROLLYARD, exit_by
from simulators import gl
from simulators.libero.entry import ENTRY

STEPS = 220
_BASELINE = ["vla-eval==0.8.0", "torch==2.13.0", "numpy==1.26.4"]  # torch reads LIBERO's initial states


def baseline_python(libero: Installation) -> Path:
    """Of a virtualenv that adds vla-eval to the packages of ours."""
    folder = libero.folder.with_name(f"{libero.folder.name}-vla-eval")
    if not (folder / "ready").exists():
        subprocess.run([libero.folder / "bin/python", "-m", "venv", "--clear", folder], check=True)
        theirs, ours = (next(each.glob("lib/*/site-packages")) for each in (folder, libero.folder))
        (theirs / "libero.pth").write_text(str(ours))
        subprocess.run([folder / "bin/python", "-I", "-m", "pip", "install", "--quiet", *_BASELINE], check=True)
        (folder / "ready").touch()
    return folder / "bin/python"


def timed(
    harness: str, python: object, command: Sequence[object], port: int, episodes: int, environment: Mapping[str, str]
) -> tuple[float, float]:
    """Steps a second while stepping, and the seconds of the whole command."""
    core, model = pinned(cores()[0]), [str(python), "-P", str(ROOT / "perf/idle_model.py"), harness, str(port)]
    with subprocess.Popen([*core, *model], env=environment, stdout=subprocess.PIPE, text=True) as server:
        try:
            until(lambda: answers(f"ws://127.0.0.1:{port}"))
            began = time.monotonic()
            subprocess.run([*core, *map(str, command)], env=environment, check=True, stdout=subprocess.DEVNULL)
            whole = time.monotonic() - began
        finally:
            server.terminate()
        calls: list[list[float]] = []
        for first, moment in map(str.split, server.communicate()[0].splitlines()):
            if first == "1":
                calls.append([])
            calls[-1].append(float(moment))
    if [len(each) for each in calls] != [-(-STEPS // CHUNK)] * episodes:
        sys.exit(f"{harness} did not run {episodes} whole episodes: it asked {[len(each) for each in calls]} times.")
    pace = sum(CHUNK * (len(each) - 1) for each in calls) / sum(each[-1] - each[0] for each in calls)
    print(f"{harness}: {pace:.2f} steps/s while stepping, and {whole:.0f} s in all", flush=True)
    return pace, whole


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", type=int, default=2)
    parser.add_argument("--episodes", type=int, default=2, help="per task")
    args = parser.parse_args()
    gl.ensure_backend()
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    url, total = f"ws://127.0.0.1:{port}", args.tasks * args.episodes
    with tempfile.TemporaryDirectory() as scratch:
        cache = Path(os.environ.get("ROLLYARD_SIMULATORS") or scratch)
        (libero := Installation("libero", ENTRY, cache)).ensure()
        python = baseline_python(libero)
        common = os.environ | ONE_THREAD | KEEP_BUFFERS
        common |= {"PYOPENGL_PLATFORM": os.environ["MUJOCO_GL"], "HF_HUB_OFFLINE": "1"}

        sources = f"{ROOT}{os.pathsep}{ROOT / 'client'}"
        environment = common | {"ROLLYARD_HOME": scratch, "ROLLYARD_SIMULATORS": str(cache), "PYTHONPATH": sources}
        definition = {"name": "spatial", "tasks": ENTRY.suites["spatial"].tasks[: args.tasks]}
        define = f"from jobs.catalog import benchmarks; benchmarks.define('libero', {definition!r}, {{}})"
        subprocess.run([*ROLLYARD, "shell", "-v0", "-c", define], env=environment, check=True)
        launch = ["launch", "evaluate", f"policy={url}", "benchmark=spatial", f"episodes={args.episodes}", "--inline"]
        ours = timed("rollyard", sys.executable, [*ROLLYARD, *launch], port, total, environment)

        benchmark = {
            "benchmark": "vla_eval.benchmarks.libero.benchmark:LIBEROBenchmark",
            "max_tasks": args.tasks,
            "episodes_per_task": args.episodes,
            "params": {"suite": "libero_spatial", "send_wrist_image": True, "send_state": True},
        }
        config = Path(scratch, "vla-eval.yaml")
        config.write_text(json.dumps({"server": {"url": url}, "output_dir": scratch, "benchmarks": [benchmark]}))
        environment = common | {"LIBERO_CONFIG_PATH": str(libero.folder / "libero"), "PYTHONPATH": ""}
        run = [python.with_name("vla-eval"), "run", "--no-docker", "--config", config]
        theirs = timed("vla-eval", python, run, port, total, environment)
    stepping, whole = ours[0] / theirs[0], theirs[1] / ours[1]
    print(f"{stepping:.1f}× while stepping, and {whole:.1f}× in all")
    exit_by({"5× while stepping": stepping >= 5, "4× in all": whole >= 4})


if __name__ == "__main__":
    main()
