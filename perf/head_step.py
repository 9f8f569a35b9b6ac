"""Times what a light head adds to a step, on one core: `python -m perf.head_step`. Run it on a quiet machine.

The weights are random, which makes no difference to the time. Exits with 1 if the target is missed.
"""

import os
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
from safetensors.torch import save_file

from perf.site import exit_by
from policies.act.network import WEIGHTS
from policies.base import Chunk, Session, blank_observation
from policies.checkpoint import write_info
from policies.chunking import ChunkSession, Schedule
from policies.correction.head import TorchHead
from policies.correction.info import PRESETS, Base, CorrectionInfo
from policies.correction.network import HeadNetwork
from policies.correction.session import Correction
from policies.transforms import QuantileScale
from rollyard.policy.observation import Observation
from rollyard.specs import CameraSpec, Specs, VectorSpec

STEPS = 3000
# name → (frame side, cameras that the head sees, state, action, latent, chunk)
CASES = {
    "Meta-World, no camera": (224, 0, 4, 4, 256, 16),
    "Conveyor, one camera": (128, 1, 4, 4, 256, 16),
    "Meta-World, two cameras": (224, 2, 4, 4, 256, 16),
    "BEHAVIOR's sizes, no camera": (224, 0, 256, 23, 2048, 32),
}


def corrected_session(
    side: int, cameras: int, state: int, action: int, latent: int, horizon: int
) -> tuple[Session, Observation]:
    specs = Specs(
        cameras=tuple(CameraSpec(name=name, height=side, width=side) for name in ("a", "b")),
        state=VectorSpec(names=("",) * state),
        action=VectorSpec(names=("",) * action),
        control_dt=0.05,
    )
    info = CorrectionInfo(
        config=PRESETS["light"].config,
        base=Base(name="", identity="", horizon=horizon, latent_width=latent),
        specs=specs,
        cameras=tuple(range(cameras)),
        state=QuantileScale(q01=(-1,) * state, q99=(1,) * state),
        action=QuantileScale(q01=(-1,) * action, q99=(1,) * action),
    )
    with tempfile.TemporaryDirectory() as folder:
        write_info(Path(folder), info)
        save_file(HeadNetwork(info).state_dict(), Path(folder) / WEIGHTS)
        head = TorchHead(Path(folder))
    chunk = Chunk(np.ones((horizon, action), np.float32), {"prefix_z": np.ones(latent, np.float32)})
    base = ChunkSession(lambda _: chunk, specs.camera_names, specs.action, Schedule(execute=8))
    return Correction(head).wrap(base), blank_observation(specs)


def main() -> None:
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    means = {}
    for name, sizes in CASES.items():
        session, seen = corrected_session(*sizes)
        taken = []
        for _ in range(STEPS):
            began = time.perf_counter()
            session.act(seen)
            taken.append(1000 * (time.perf_counter() - began))
        means[name] = statistics.fmean(taken[100:])
        print(f"{name:<30} mean {means[name]:.2f} ms, 99th percentile {np.percentile(taken[100:], 99):.2f} ms")
    exit_by({f"under 1 ms: {name}": means[name] < 1 for name in list(CASES)[:2]})


if __name__ == "__main__":
    main()
