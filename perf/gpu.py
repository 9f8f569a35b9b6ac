"""Measures rendering, training and batched inference on this host's GPU, with no database or broker.

`python -m perf.gpu` refuses a host without one. With `--cpu` it takes the same steps on the `tiny` preset, which shows
only that the script works.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

from jobs.processes import hardware
from jobs.processes.servers import start_policy_server
from perf import offline
from rollyard.recording import Recording

FRAMES, STEPS = 100, 40
_IN_SOFTWARE = {
    "__EGL_VENDOR_LIBRARY_FILENAMES": "/usr/share/glvnd/egl_vendor.d/50_mesa.json",
    "LIBGL_ALWAYS_SOFTWARE": "1",
    "MUJOCO_EGL_DEVICE_ID": "0",
    "LP_NUM_THREADS": "0",
}


def render() -> None:
    from simulators.metaworld.adapter import MetaWorld  # chooses the GL back end

    from OpenGL import GL  # isort: skip

    simulator = MetaWorld({"cameras": ["corner"], "resolution": 224, "quality": "fast"})
    simulator.reset({"task": offline.TASK, "seed": 0})
    simulator.observe(["corner"])
    began = time.perf_counter()
    for _ in range(FRAMES):
        simulator.observe(["corner"])
    milliseconds = 1000 * (time.perf_counter() - began) / FRAMES
    print(f"A Meta-World frame takes {milliseconds:.1f} ms on {GL.glGetString(GL.GL_RENDERER).decode()}", flush=True)
    simulator.close()


def train_and_serve(preset: str, scratch: Path) -> None:
    import jax  # only once the GPUs have been chosen

    from policies.flow.learner import train

    if preset != "tiny" and jax.default_backend() == "cpu":
        sys.exit("JAX sees no GPU. Install its CUDA build: see docs/deployment.md.")
    source, device = offline.demonstrations(scratch / "episodes", 8), jax.devices()[0].device_kind
    for precision in ("float32", "bfloat16"):
        observer = offline.Observer()
        train(offline.job_for(preset, source, scratch / precision, STEPS, bfloat16=precision == "bfloat16"), observer)
        pace = statistics.median(observer.paces[5:])
        print(f"`{preset}` trains at {pace:.1f} steps/s in {precision} on {device}, to a loss of {observer.loss:.3f}")
    offline.compare_batching(preset, partial(start_policy_server, observer.checkpoint), Recording(source.folders[0]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cpu", action="store_true")
    parser.add_argument("--render", action="store_true", help="measure rendering alone, as the environment says")
    args = parser.parse_args()
    if args.render:
        return render()
    gpus = [] if args.cpu else hardware.find_gpus()[:1]
    if not gpus and not args.cpu:
        parser.error("this host has no NVIDIA GPU")
    os.environ |= {**hardware.environment_for(gpus), "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    for settings in ({}, _IN_SOFTWARE):
        subprocess.run([sys.executable, "-m", "perf.gpu", "--render"], env=os.environ | settings, check=True)
    with tempfile.TemporaryDirectory() as scratch:
        return train_and_serve("tiny" if args.cpu else "base", Path(scratch))


if __name__ == "__main__":
    main()
