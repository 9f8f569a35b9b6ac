"""A trained head, ready to correct one step at a time."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from policies.act.network import WEIGHTS, load_weights, read_tensors
from policies.correction.info import read_info
from policies.correction.network import HeadNetwork
from policies.correction.session import Plan
from policies.correction.tuples import head_frames, head_inputs


class TorchHead:
    def __init__(self, folder: Path) -> None:
        # A step is too little work for a card or a second thread, and one thread rounds alike on every worker.
        torch.set_num_threads(1)
        self.info = read_info(folder)
        self._network = HeadNetwork(self.info).eval()
        load_weights(self._network, read_tensors(folder / WEIGHTS))

    def delta(self, state: np.ndarray, frames: Sequence[np.ndarray], plan: Plan, offset: int) -> np.ndarray:
        images = head_frames(frames, self.info.config.image_size)
        inputs = head_inputs(
            self.info, state[None], images[None], Plan(*(part[None] for part in plan)), np.array([offset])
        )
        with torch.inference_mode():
            delta = self._network({name: torch.tensor(values) for name, values in inputs.items()})
        return delta[0].numpy() * self.info.action.half_span
