"""The controller at inference time: controller.npz and this file need NumPy alone.

feature and history → 256 → 256 → three categorical heads, for movement, yaw and pitch.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Self

import numpy as np

FILE = "controller.npz"
HEADS = ("move", "yaw", "pitch")
HISTORY_STEPS, HISTORY_SCALE = 20, (64.0, 16.0)  # of yaw and pitch


def history_values(camera_actions: Sequence[np.ndarray] | np.ndarray) -> np.ndarray:
    """(40,), from all the (yaw, pitch) of an episode so far: the last 20, oldest first, with zeros before the start."""
    recent = np.reshape(camera_actions[-HISTORY_STEPS:], (-1, 2)).astype(np.float64) / HISTORY_SCALE
    return np.round(np.pad(recent, ((HISTORY_STEPS - len(recent), 0), (0, 0))), 4).ravel().astype(np.float32)


class Controller:
    """Its arrays: `feature_mean`, `feature_scale`, `w1`…`w3` as (outputs, inputs), `b1`…`b3`, and a table per head.

    A head's table has a row per bin, and a column per action value. An action is the sum of the three chosen rows.
    """

    def __init__(self, arrays: Mapping[str, np.ndarray]) -> None:
        self.arrays = dict(arrays)
        self.tables = [arrays[head] for head in HEADS]
        self._starts = np.cumsum([0, *map(len, self.tables)])[:-1]
        self.camera_places = [int(np.abs(table).sum(0).argmax()) for table in self.tables[1:]]
        self.width = len(arrays["feature_mean"])

    @classmethod
    def load(cls, path: Path) -> Self:
        with np.load(path, allow_pickle=False) as arrays:
            return cls(dict(arrays))

    def save(self, path: Path) -> None:
        np.savez(path, allow_pickle=False, **self.arrays)

    def log_probs(self, feature: np.ndarray, history: np.ndarray) -> np.ndarray:
        """The log-probability of every bin, head after head."""
        arrays = self.arrays
        values = np.concatenate([(feature - arrays["feature_mean"]) / arrays["feature_scale"], history])
        for layer in "12":
            values = np.maximum(arrays[f"w{layer}"] @ values + arrays[f"b{layer}"], 0)
        heads = np.split(arrays["w3"] @ values + arrays["b3"], self._starts[1:])
        return np.concatenate([logits - np.logaddexp.reduce(logits) for logits in heads])

    def sample(self, log_probs: np.ndarray, random: np.random.Generator) -> np.ndarray:
        """A bin per head."""
        noisy = log_probs + random.gumbel(size=len(log_probs))
        return np.array([head.argmax() for head in np.split(noisy, self._starts[1:])])

    def log_prob(self, log_probs: np.ndarray, bins: np.ndarray) -> np.ndarray:
        """The joint log-probability of bins (…, 3), from log_probs (…, all bins)."""
        return np.take_along_axis(log_probs, bins + self._starts, -1).sum(-1)

    def action(self, bins: np.ndarray) -> np.ndarray:
        return np.sum([table[chosen] for table, chosen in zip(self.tables, bins, strict=True)], 0)
