"""Changes to training frames that keep a policy from leaning on a codec's artefacts."""

from functools import cache

import numpy as np

# All in grey levels of 255, except for the gain.
_MAX_NOISE = 12.0
_MAX_OFFSET = 6.0
_MAX_GAIN = 0.06
_BANK_VALUES = 2**22


def augment(images: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """uint8 (cameras, height, width, 3) → the same, with each frame's colours shifted and noise added.

    Nothing is moved, since a fixed camera's pixel positions are what tells a small policy where things are.
    """
    per_channel = (len(images), 1, 1, 3)
    gain = random.uniform(1 - _MAX_GAIN, 1 + _MAX_GAIN, per_channel).astype(np.float32)
    offset = random.uniform(-_MAX_OFFSET, _MAX_OFFSET, per_channel).astype(np.float32)
    start = random.integers(_BANK_VALUES)
    noise = _noise_bank(images.size)[start : start + images.size].reshape(images.shape)
    changed = images * gain + (offset + 0.5) + noise * np.float32(random.uniform(0, _MAX_NOISE))
    return changed.clip(0, 255).astype(np.uint8)


@cache
def _noise_bank(longest_slice: int) -> np.ndarray:
    """Drawing fresh noise for every frame would cost more than a training step on a CPU."""
    return np.random.default_rng(0).standard_normal(_BANK_VALUES + longest_slice, np.float32)
