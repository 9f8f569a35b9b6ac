"""What GRPO asks of a policy. The objective is computed once, in NumPy, so a back end only hands in gradients."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from policies.base import Policy
from rollyard.recording import Recording

Rows = dict[str, np.ndarray]  # arrays that share their first axis
OLD_LOG_PROB = "old_log_prob"


@dataclass(frozen=True)
class Tuning:
    learning_rate: float
    noise: float  # the std of exploration, in normalised action units
    seed: int = 0


class Tunable(ABC):
    """Weights and their optimiser. It is built from the checkpoint that the tuning starts from."""

    @abstractmethod
    def save(self, folder: Path) -> None:
        """Writes the weights as the back end's loader reads them, and all that `resume` needs."""

    @abstractmethod
    def resume(self, folder: Path) -> None: ...


class StochasticChunks(Tunable):
    """A back end that samples chunks, and knows how likely each draw was. Rows hold `Transforms.inputs`."""

    @abstractmethod
    def explore(self, inputs: Rows, random: np.random.Generator) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Normalised chunks (rows, horizon, size), the draws (rows, …) that led to them, and their `log_probs`."""

    @abstractmethod
    def log_probs(self, inputs: Rows, draws: np.ndarray) -> np.ndarray:
        """(rows, horizon): each action's share of the log-probability of its draw, under the present weights."""

    @abstractmethod
    def ascend(self, inputs: Rows, draws: np.ndarray, weights: np.ndarray) -> None:
        """One optimiser step that raises sum(weights × log_probs)."""


class DifferentiableChunks(Tunable):
    """A deterministic back end. It explores through Gaussian noise on its actions."""

    @abstractmethod
    def means(self, inputs: Rows) -> np.ndarray:
        """Normalised chunks (rows, horizon, size)."""

    @abstractmethod
    def ascend(self, inputs: Rows, direction: np.ndarray) -> None:
        """One optimiser step that raises sum(direction × means)."""


class Actor(Policy, Tunable):
    """A policy that explores, and records what it needs to score its decisions again."""

    @abstractmethod
    def transitions(self, recording: Recording) -> Rows:
        """A row for each of its decisions in the episode, with OLD_LOG_PROB as it was when the decision was made."""

    @abstractmethod
    def log_probs(self, rows: Rows) -> np.ndarray:
        """(rows,), of the executed actions alone."""

    @abstractmethod
    def reference_log_probs(self, rows: Rows) -> np.ndarray:
        """The same, under the frozen weights that the tuning started from."""

    @abstractmethod
    def ascend(self, rows: Rows, weights: np.ndarray) -> None:
        """One optimiser step that raises sum(weights × log_probs)."""


def take(rows: Mapping[str, np.ndarray], which: np.ndarray | slice) -> Rows:
    return {name: values[which] for name, values in rows.items()}
