"""How a factor changes an episode on Rollyard's side of the env protocol, and so on every simulator."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from typing import Any, Protocol

import numpy as np

from rollyard.specs import VectorSpec


class Source(Protocol):
    """What an effect can take from the simulator."""

    def frames_of_another_episode(self, random: np.random.Generator) -> dict[str, np.ndarray]:
        """By camera, the first frames of the same task from another initial state."""

    def other_instructions(self, random: np.random.Generator) -> Iterator[str]:
        """Those of other tasks that ask for something else, in a random order, the benchmark's own first."""


class Effect:
    """One factor at one level, in one episode. Each method must be a pure function of its arguments and `random`."""

    def __init__(self, factor: str, level: Any, seed: int) -> None:
        self.factor, self.level, self._seed = factor, level, seed

    def random(self, *parts: str | int) -> np.random.Generator:
        """The same draws for the same episode, factor and `parts`, such as a camera and a step, at any level."""
        digest = hashlib.sha256(json.dumps([self._seed, self.factor, *parts]).encode()).digest()
        return np.random.default_rng(int.from_bytes(digest[:16], "big"))

    def prepare(self, source: Source) -> None:
        """Called before the episode's reset, while the simulator is free to start others."""

    def stilled(self, cameras: Sequence[str]) -> Sequence[str]:
        """Those of the cameras that are rendered only once. `image` then gets their first frame at every step."""
        return ()

    def image(self, pixels: np.ndarray, camera: str, step: int) -> np.ndarray:
        """uint8 RGB of shape (height, width, 3). Return a new array of that shape, and leave this one as it is."""
        return pixels

    def state(self, state: np.ndarray, step: int) -> np.ndarray:
        return state

    def prompt(self, prompt: str) -> str:
        """Called for the first instruction, and for each that takes over."""
        return prompt

    def action(self, action: np.ndarray, spec: VectorSpec, step: int) -> np.ndarray:
        """What is executed in place of the policy's action. It is clipped afterwards."""
        return action
