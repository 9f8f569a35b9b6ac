"""Makes a deterministic back end explore, by Gaussian noise on each normalised action."""

from pathlib import Path

import numpy as np

from policies.reinforcement.contract import DifferentiableChunks, Rows, StochasticChunks


class GaussianChunks(StochasticChunks):
    """A draw is the noisy chunk before the simulator's bounds clip it, so its density is exact."""

    def __init__(self, inner: DifferentiableChunks, std: float) -> None:
        self._inner, self._std = inner, std

    def explore(self, inputs: Rows, random: np.random.Generator) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        means = self._inner.means(inputs)
        chunks = (means + self._std * random.standard_normal(means.shape)).astype(np.float32)
        return chunks, chunks, self._log_density(chunks - means)

    def log_probs(self, inputs: Rows, draws: np.ndarray) -> np.ndarray:
        return self._log_density(draws - self._inner.means(inputs))

    def ascend(self, inputs: Rows, draws: np.ndarray, weights: np.ndarray) -> None:
        direction = weights[..., None] * (draws - self._inner.means(inputs)) / self._std**2
        self._inner.ascend(inputs, direction.astype(np.float32))

    def save(self, folder: Path) -> None:
        self._inner.save(folder)

    def resume(self, folder: Path) -> None:
        self._inner.resume(folder)

    def _log_density(self, noise: np.ndarray) -> np.ndarray:
        return (-((noise / self._std) ** 2) / 2 - np.log(self._std * np.sqrt(2 * np.pi))).sum(-1)
