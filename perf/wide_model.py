"""A policy server for perf.batching: `python -m perf.wide_model SPECS BATCH`.

Its model spends each inference reading 200 MB of weights, as a large one does on a GPU, and so batching helps it.
"""

import sys
from collections.abc import Sequence

import torch

from policies.base import Chunks, Model, Observations
from policies.serving.batching import BatchedChunkPolicy
from policies.serving.server import open_server
from rollyard.policy import websocket_server
from rollyard.specs import Specs

WIDTH, DEPTH = 2048, 12


class Wide(Model):
    horizon, execute = 16, 8

    def __init__(self, specs: Specs) -> None:
        self.specs = specs
        self._layers = torch.nn.Sequential(*(torch.nn.Linear(WIDTH, WIDTH) for _ in range(DEPTH)))

    def infer(self, observations: Observations, noise_keys: Sequence[int], *, latents: bool) -> Chunks:
        pixels = next(iter(observations["images"].values())).reshape(len(noise_keys), -1)[:, :WIDTH]
        with torch.inference_mode():
            values = self._layers(torch.tensor(pixels) / 255)[:, : self.horizon * self.specs.action.size]
        return Chunks(values.reshape(len(noise_keys), self.horizon, -1).numpy())


if __name__ == "__main__":
    model, batch = Wide(Specs.model_validate_json(sys.argv[1])), int(sys.argv[2])
    policy = BatchedChunkPolicy(model, batch) if batch > 1 else model
    websocket_server.announce_and_serve(open_server(policy, "openpi", websocket_server.LOOPBACK, 0))
