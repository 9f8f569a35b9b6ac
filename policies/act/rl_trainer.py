"""The chunked transformer under GRPO."""

from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file

from policies.act.network import WEIGHTS, load_network, load_weights, read_tensors, tensors
from policies.act.optimising import descend, load_optimiser, save_optimiser
from policies.checkpoint import CheckpointInfo
from policies.reinforcement.contract import DifferentiableChunks, Rows, Tuning
from rollyard.devices import torch_device


class ActRLTrainer(DifferentiableChunks):
    def __init__(self, folder: Path, info: CheckpointInfo, tuning: Tuning) -> None:
        self._device = torch_device(repeatable=True, full_precision=True)  # or rounding would pass for a new ratio
        self._network = load_network(folder, info).to(self._device)
        self._optimiser = torch.optim.Adam(self._network.parameters(), tuning.learning_rate)

    def means(self, inputs: Rows) -> np.ndarray:
        with torch.no_grad():
            return self._network(tensors(inputs, self._device))[0].cpu().numpy()

    def ascend(self, inputs: Rows, direction: np.ndarray) -> None:
        chunks, _ = self._network(tensors(inputs, self._device))
        self._optimiser.zero_grad()
        chunks.backward(-torch.tensor(direction, device=self._device))
        descend(self._optimiser)

    def save(self, folder: Path) -> None:
        save_file(self._network.state_dict(), folder / WEIGHTS)
        save_optimiser(self._optimiser, folder)

    def resume(self, folder: Path) -> None:
        load_weights(self._network, read_tensors(folder / WEIGHTS))
        load_optimiser(self._optimiser, folder)
