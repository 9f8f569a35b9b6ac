"""Trees of arrays on disk, as Orbax checkpoints."""

from pathlib import Path
from typing import Any

import jax
import orbax.checkpoint as ocp

from policies.checkpoint import CheckpointError

PARAMS = "params"  # the moving average, which is what gets served
TRAIN_STATE = "train_state"  # raw weights and optimiser, to resume


def save_tree(folder: Path, tree: Any) -> None:
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder.resolve(), tree)


def restore_tree(folder: Path, like: Any) -> Any:
    """Restores onto this machine's first device, wherever the tree was saved."""
    here = jax.sharding.SingleDeviceSharding(jax.local_devices()[0])
    shapes = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=here), like)
    try:
        with ocp.StandardCheckpointer() as checkpointer:
            return checkpointer.restore(folder.resolve(), shapes)
    except Exception as error:  # Orbax wraps its causes in a plain Exception
        raise CheckpointError(f"Cannot load the weights in {folder}: {error}") from error
