"""Takes the actions and latents out of a server's reply, with or without a batch axis of one."""

from typing import Any

import numpy as np

from policies.base import PolicyError, checked_numbers
from rollyard.policy import openpi


def chunk(reply: dict[str, Any], *sizes: int) -> np.ndarray:
    """(steps, one of `sizes`). A vector is one action: as a chunk of 1-value actions it would hide a wrong size."""
    sent = _numbers(reply, openpi.ACTIONS)
    actions = np.atleast_2d(_without_batch(sent, 2))
    if actions.ndim != 2 or actions.shape[1] not in sizes or not len(actions):
        needed = " or ".join(f"(steps, {size})" for size in sizes)
        raise PolicyError(f"The policy's actions have shape {sent.shape}; the simulator needs {needed}")
    return actions


def single_action(reply: dict[str, Any], name: str, *sizes: int) -> np.ndarray:
    """(1, size), for a protocol that has no chunks."""
    sent = _numbers(reply, name)
    if (action := np.atleast_2d(_without_batch(sent, 2))).shape not in [(1, size) for size in sizes]:
        needed = " or ".join(f"({size},)" for size in sizes)
        raise PolicyError(f"The policy's action has shape {sent.shape}; the simulator needs {needed}")
    return action


def extras(reply: dict[str, Any]) -> dict[str, np.ndarray]:
    axes = {openpi.PREFIX_Z: 1, openpi.LOG_PROB: 0}
    return {name: _without_batch(_numbers(reply, name), axes[name]) for name in axes if reply.get(name) is not None}


def _without_batch(values: np.ndarray, axes: int) -> np.ndarray:
    """`axes` is how many it has without one."""
    return values.squeeze(0) if values.ndim > axes and len(values) == 1 else values


def _numbers(reply: dict[str, Any], name: str) -> np.ndarray:
    if name not in reply:
        raise PolicyError(f"The policy's reply has no '{name}', only {list(reply)[:10]}")
    if isinstance(value := reply[name], dict):
        raise PolicyError(
            f"The policy's '{name}' is not an array of numbers in OpenPI's or msgpack-numpy's encoding, but a map "
            f"with the keys {list(value)[:10]!s:.200}"
        )
    return checked_numbers(value, name)
