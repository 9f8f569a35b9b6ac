"""Reads a stored checkpoint's arrays with their own libraries."""

import numpy as np
from safetensors.numpy import load_file

from jobs.models import Checkpoint
from jobs.storage import storage


def stored_arrays(name):
    """The weights, and whatever is stored with them, such as their average and the optimiser."""
    found = []
    for part in sorted(storage().local_path(Checkpoint.objects.get(name=name).path).iterdir()):
        if part.is_dir():
            found += _from_orbax(part)
        elif part.suffix == ".safetensors":
            found += [array for _, array in sorted(load_file(part).items())]
        elif part.suffix == ".npy":
            found.append(np.load(part))
    assert any(array.any() for array in found)
    return found


def assert_same_weights(one, other):
    for ours, theirs in zip(stored_arrays(one), stored_arrays(other), strict=True):
        np.testing.assert_array_equal(ours, theirs)


def _from_orbax(folder):
    import jax  # slow to import, and most back ends need none
    import orbax.checkpoint as ocp

    reader = ocp.PyTreeCheckpointer()
    as_numpy = jax.tree.map(
        lambda _: ocp.RestoreArgs(restore_type=np.ndarray), reader.metadata(folder).item_metadata.tree
    )
    found = jax.tree.leaves(reader.restore(folder, restore_args=as_numpy))
    assert len(found) > 20
    return found
