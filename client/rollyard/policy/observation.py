"""What a policy is shown at one step."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
from PIL import Image


@dataclass(frozen=True)
class Guide:
    """For Real-Time Chunking: the next chunk is steered towards what remains of the one before."""

    remainder: np.ndarray  # (horizon − execute, size), from this step on
    delay: int  # this many actions of it will be executed whatever the new chunk says
    strength: float


@dataclass(frozen=True)
class Observation:
    step: int
    prompt: str
    state: np.ndarray
    images: Mapping[str, np.ndarray]  # exactly the cameras that were asked for
    sim_state: np.ndarray | None = None  # None unless the policy is privileged
    expert_action: np.ndarray | None = None
    extras: Mapping[str, np.ndarray] = field(default_factory=dict)  # what an external evaluator sends beyond these
    guide: Guide | None = None
    step_limit: int | None = None  # of the episode, where it is known
    earlier: tuple["Observation", ...] = ()  # of the steps just before, for a policy with a history


def resize_with_padding(pixels: np.ndarray, side: int) -> np.ndarray:
    """Fits a frame into a square, centred on black, keeping its proportions."""
    if pixels.dtype != np.uint8 or pixels.ndim != 3 or pixels.shape[2] != 3 or not pixels.size:
        raise ValueError(f"a frame must be uint8 of shape (height, width, 3), not {pixels.dtype} {pixels.shape}")
    longest = max(pixels.shape[:2])
    height, width = (max(1, length * side // longest) for length in pixels.shape[:2])
    square = np.zeros((side, side, 3), np.uint8)
    top, left = (side - height) // 2, (side - width) // 2
    resized = Image.fromarray(pixels).resize((width, height), Image.Resampling.BILINEAR)
    square[top : top + height, left : left + width] = np.asarray(resized)
    return square
