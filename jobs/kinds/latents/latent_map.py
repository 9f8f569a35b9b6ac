"""A map of latents: built on a worker, stored as two array files, and searched by the web process."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

POINT = np.dtype([("episode", "i8"), ("step", "i4"), ("training", "?"), ("x", "f4"), ("y", "f4"), ("novelty", "f4")])

_POINTS_FILE, _LATENTS_FILE = "points.npy", "latents.npy"
_BLOCK = 1024  # rows of a distance matrix held at once


@dataclass(frozen=True)
class LatentMap:
    """`novelty` is the distance to the nearest training step of another episode, and NaN without training data.

    Its unit is the distance that 95% of the training steps stay within, so values above 1 are unusual.
    """

    points: np.ndarray  # (steps,) of POINT, episode by episode
    latents: np.ndarray  # (steps, width)

    @classmethod
    def build(cls, points: np.ndarray, latents: np.ndarray) -> tuple[Self, float]:
        """Fills in x, y and novelty. Also returns the share of the runs' variance that the two axes show."""
        points, of_runs = points.copy(), ~points["training"]
        latents = latents.astype(np.float32)
        centred = latents - latents[of_runs].mean(0)
        variances, axes = np.linalg.eigh(centred[of_runs].T.astype(np.float64) @ centred[of_runs])
        plane = np.pad(axes[:, ::-1][:, :2], ((0, 0), (0, max(0, 2 - latents.shape[1]))))
        plane *= np.where(plane[np.abs(plane).argmax(0), [0, 1]] < 0, -1, 1)  # the solver picks signs freely
        points["x"], points["y"] = (centred @ plane).T
        points["novelty"] = _novelty(points, centred)
        return cls(points, latents), float(variances[-2:].sum() / max(variances.sum(), 1e-12))

    def save(self, folder: Path) -> None:
        folder.mkdir(parents=True)
        np.save(folder / _POINTS_FILE, self.points)
        np.save(folder / _LATENTS_FILE, self.latents)

    @classmethod
    def load(cls, folder: Path) -> Self:
        arrays = (np.load(folder / name, mmap_mode="r", allow_pickle=False) for name in (_POINTS_FILE, _LATENTS_FILE))
        return cls(*arrays)

    def locate(self, episode: int, step: int) -> int | None:
        """The episode's last point at or before the step."""
        before = np.flatnonzero((self.points["episode"] == episode) & (self.points["step"] <= step))
        return int(before[np.argmax(self.points["step"][before])]) if len(before) else None

    def neighbours(self, place: int, *, training: bool, count: int) -> list[tuple[int, float]]:
        """(point, distance) in the full space, nearest first. Each other episode gives its nearest step only."""
        episodes = self.points["episode"]
        others = np.flatnonzero((self.points["training"] == training) & (episodes != episodes[place]))
        blocks = (others[start : start + 8 * _BLOCK] for start in range(0, len(others), 8 * _BLOCK))
        distances = np.concatenate(
            [[], *(np.linalg.norm(self.latents[block] - self.latents[place], axis=1) for block in blocks)]
        )
        order = np.argsort(distances, kind="stable")
        firsts = np.sort(np.unique(episodes[others[order]], return_index=True)[1])[:count]
        return [(int(others[rank]), float(distances[rank])) for rank in order[firsts]]


def _novelty(points: np.ndarray, latents: np.ndarray) -> np.ndarray:
    training = points["training"]
    known, known_episodes = latents[training], points["episode"][training]
    if len(set(known_episodes)) < 2:
        return np.full(len(points), np.nan)
    known_squares = (known**2).sum(1)
    nearest = np.empty(len(points))
    for start in range(0, len(points), _BLOCK):
        block = slice(start, start + _BLOCK)
        squares = (latents[block] ** 2).sum(1)[:, None] - 2 * latents[block] @ known.T + known_squares
        squares[points["episode"][block, None] == known_episodes] = np.inf
        nearest[block] = np.sqrt(np.maximum(squares.min(1), 0))
    return nearest / max(np.quantile(nearest[training], 0.95), 1e-9)
