"""The bins of the three heads, from an action's spec alone."""

from itertools import product

import numpy as np

from policies.controller.numpy_controller import HEADS
from rollyard.specs import Specs

# Shares of each bound. They are finest near zero, where aiming needs them.
_STEPS = {
    "yaw": np.array([1, 2, 4, 6, 8, 12, 16, 24, 32, 48, 64]) / 64,
    "pitch": np.array([1, 2, 4, 8, 12, 16]) / 16,
}
_MAX_MOVEMENTS = 6


def problem(specs: Specs) -> str | None:
    """Why no controller can act under these specs, or None if one can."""
    action = specs.action
    if not set(_STEPS) <= set(action.names):
        return f"A controller needs the action values yaw and pitch. These are: {', '.join(action.names)}."
    if not (action.low and action.high):
        return "A controller needs an action with bounds."
    if action.size - len(_STEPS) > _MAX_MOVEMENTS:
        return f"A controller takes at most {_MAX_MOVEMENTS} action values beside yaw and pitch."
    return None if specs.cameras else "A controller needs a camera."


def tables(specs: Specs) -> dict[str, np.ndarray]:
    """Head → (bins, action size). Every other value than yaw and pitch is at one of its bounds, or at zero."""
    names, low, high = specs.action.names, np.array(specs.action.low), np.array(specs.action.high)
    levels = [[0] if name in _STEPS else sorted({a, 0, b}) for name, a, b in zip(names, low, high, strict=True)]
    found = {"move": np.array(list(product(*levels)))}
    for name, shares in _STEPS.items():
        place = names.index(name)
        found[name] = np.outer([*low[place] * shares[::-1], 0, *high[place] * shares], np.eye(len(names))[place])
    return {head: found[head].astype(np.float32) for head in HEADS}


def nearest(actions: np.ndarray, of_heads: dict[str, np.ndarray]) -> np.ndarray:
    """(steps, 3): the bin of each head that comes closest."""
    columns = []
    for table in of_heads.values():
        own = table.any(0)
        columns.append(np.linalg.norm(actions[:, None, own] - table[:, own], axis=-1).argmin(1))
    return np.stack(columns, 1)
