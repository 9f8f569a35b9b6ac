"""A base policy whose chunks tell when they were inferred."""

import numpy as np

from policies.base import Chunk, ChunkPolicy
from rollyard.specs import Specs

HORIZON = 6


def specs_of(state=2, action=2, cameras=("front",)):
    return Specs(
        cameras=[{"name": name, "height": 16, "width": 16} for name in cameras],
        state={"names": list(map(str, range(state)))},
        action={"names": list(map(str, range(action)))},
        control_dt=0.1,
    )


class Stamping(ChunkPolicy):
    """Action k of the chunk inferred at state (_, t) is (t, k), and its latent is t."""

    horizon, execute, specs = HORIZON, 3, specs_of()

    def __init__(self):
        self.seen = []

    def infer_chunk(self, observation, noise_key=0, *, latents=True):
        self.seen.append((observation.step, list(observation.images)))
        now = observation.state[1]
        return Chunk(np.float32([[now, k] for k in range(HORIZON)]), {"prefix_z": np.float32([now])} if latents else {})
