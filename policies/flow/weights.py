"""Trees of arrays on disk, as Orbax checkpoints. They are whole NumPy arrays, so they load on any devices."""

from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
from flax import nnx

from policies.checkpoint import CheckpointError
from policies.flow.entry import FlowConfig
from policies.flow.matching import build_network
from policies.transforms import Transforms

PARAMS = "params"  # the moving average, which is what gets served
TRAIN_STATE = "train_state"  # raw weights and optimiser, to resume


def load_network(folder: Path, config: FlowConfig, transforms: Transforms) -> tuple[Any, Any]:
    """The network's graph and its served weights, for `nnx.merge`."""
    graph, shapes = nnx.split(nnx.eval_shape(lambda: build_network(config, transforms, seed=0)))
    return graph, restore_tree(folder / PARAMS, nnx.to_pure_dict(shapes))


def save_state(folder: Path, name: str, state: dict[str, Any]) -> None:
    """Saves the state's `average` as the served weights, and the rest under `name`."""
    save_tree(folder / PARAMS, state["average"])
    save_tree(folder / name, {key: value for key, value in state.items() if key != "average"})


def restore_state(folder: Path, name: str, like: dict[str, Any]) -> dict[str, Any]:
    rest = restore_tree(folder / name, {key: value for key, value in like.items() if key != "average"})
    return {**rest, "average": restore_tree(folder / PARAMS, like["average"])}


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
