"""Trees of arrays on disk, as Orbax checkpoints. They are whole NumPy arrays, so they load on any devices."""

from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp

from policies.checkpoint import CheckpointError

PARAMS = "params"  # the moving average, which is what gets served
TRAIN_STATE = "train_state"  # raw weights and optimiser, to resume


def save_tree(folder: Path, tree: Any) -> None:
    folder.parent.mkdir(parents=True, exist_ok=True)
    with _checkpointer() as checkpointer:
        checkpointer.save(folder.resolve(), tree)


def restore_tree(folder: Path, like: Any) -> Any:
    blanks = jax.tree.map(lambda leaf: np.empty(leaf.shape, leaf.dtype), like)
    try:
        with _checkpointer() as checkpointer:
            tree = checkpointer.restore(folder.resolve(), blanks)
    except Exception as error:  # Orbax wraps its causes in a plain Exception
        raise CheckpointError(f"Cannot load the weights in {folder}: {error}") from error
    for (path, found), wanted in zip(jax.tree.leaves_with_path(tree), jax.tree.leaves(blanks), strict=True):
        if found.shape != wanted.shape:
            problem = f"{jax.tree_util.keystr(path)} has shape {found.shape}, not {wanted.shape}"
            raise CheckpointError(f"Cannot load the weights in {folder}: {problem}")
    return tree


def _checkpointer() -> ocp.StandardCheckpointer:
    """One that works alone. Orbax would otherwise wait for every host, and need a folder that all of them see."""
    host = jax.process_index()
    alone = ocp.options.MultiprocessingOptions(host, {host}, barrier_sync_key_prefix=f"host-{host}")
    return ocp.StandardCheckpointer(multiprocessing_options=alone)
