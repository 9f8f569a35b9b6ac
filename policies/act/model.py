"""A trained chunked transformer, ready for inference."""

from collections.abc import Sequence
from pathlib import Path

import torch

from policies.act.network import load_network, tensors
from policies.base import Chunks, Model, Observations
from policies.checkpoint import CheckpointInfo
from rollyard.devices import torch_device


class ActModel(Model):
    def __init__(self, folder: Path, info: CheckpointInfo) -> None:
        self.specs, self.horizon, self.execute = info.specs, info.horizon, info.execute
        self._transforms, self._device = info.transforms, torch_device(repeatable=True)
        self._network = load_network(folder, info).to(self._device).eval()

    def infer(self, observations: Observations, noise_keys: Sequence[int], *, latents: bool) -> Chunks:
        with torch.inference_mode():
            chunks, prefix_z = self._network(tensors(self._transforms.batch(observations), self._device))
        return Chunks(self._transforms.action.restore(chunks.cpu().numpy()), prefix_z.cpu().numpy())
