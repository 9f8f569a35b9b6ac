"""ROOT OUT: saves what TensorFlow Datasets decodes, with the episodes joined, as arrays in OUT."""

import sys
from collections import defaultdict

import offline  # noqa: F401

# isort: split
import numpy as np
import tensorflow_datasets as tfds
from tensorflow_datasets.core.utils import gcs_utils

gcs_utils._is_gcs_disabled = True  # or it may look for the dataset's description in its public bucket


def collect(tree, path, columns):
    for name, value in tree.items():
        if isinstance(value, dict):
            collect(value, f"{path}{name}/", columns)
        else:
            columns[path + name].append(value.decode() if isinstance(value, bytes) else value)


root, out = sys.argv[1:]
builder, columns = tfds.builder_from_directory(root), defaultdict(list)
in_order = tfds.ReadConfig(interleave_cycle_length=1)
for episode in tfds.as_numpy(builder.as_dataset(split="train", read_config=in_order)):
    for step in episode.pop("steps"):
        collect(step, "", columns)
    collect(episode, "", columns)
np.savez(out, **columns, name=builder.name, episodes=builder.info.splits["train"].num_examples)
