"""A trained head, ready to correct one step at a time."""

import logging
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import torch

from policies.act.network import WEIGHTS, load_weights, read_tensors
from policies.checkpoint import read_as
from policies.correction.info import CorrectionInfo
from policies.correction.network import HeadNetwork
from policies.correction.session import BaseChunk, pad_chunk
from policies.correction.tuples import head_frames, head_inputs

logger = logging.getLogger(__name__)


class TorchHead:
    def __init__(self, folder: Path) -> None:
        # A step is too little work for a GPU or a second thread, and one thread rounds alike on every worker.
        torch.set_num_threads(1)
        logger.info("The residual head corrects each step on the CPU, whichever device its base policy uses")
        self.info = read_as(CorrectionInfo, folder)
        network = HeadNetwork(self.info).eval().requires_grad_(False)
        load_weights(network, read_tensors(folder / WEIGHTS))
        self._network: Callable[[dict[str, torch.Tensor]], torch.Tensor] = network
        if self.info.config.architecture == "mlp":  # so small that Python's dispatch would take half of its time
            specs, base = self.info.specs, self.info.base
            actions, latent = np.zeros((1, specs.action.size)), np.zeros(base.latent_width)
            chunk = pad_chunk(actions, latent, base.horizon, base.latent_width)
            frames = [np.zeros((1, 1, 3), np.uint8)] * len(self.info.cameras)
            example = self._inputs(np.zeros(specs.state.size), frames, chunk, 0)
            # Tracing is deprecated, but its successor needs a C compiler. It warns of sizes, which never change here.
            with warnings.catch_warnings(action="ignore"):
                self._network = torch.jit.freeze(torch.jit.trace(network, (example,), check_trace=False))

    def delta(self, state: np.ndarray, frames: Sequence[np.ndarray], chunk: BaseChunk, offset: int) -> np.ndarray:
        # Optimising after the first calls would round later steps differently, and episodes would not repeat.
        with torch.inference_mode(), torch.jit.optimized_execution(False):
            return self._network(self._inputs(state, frames, chunk, offset))[0].numpy() * self.info.action.half_span

    def _inputs(
        self, state: np.ndarray, frames: Sequence[np.ndarray], chunk: BaseChunk, offset: int
    ) -> dict[str, torch.Tensor]:
        images = head_frames(frames, self.info.config.image_size)[None]
        chunks = BaseChunk(*(part[None] for part in chunk))
        inputs = head_inputs(self.info, state[None], images, chunks, np.array([offset]))
        return {name: torch.from_numpy(values) for name, values in inputs.items()}
