"""ROOT OUT BACKEND: saves every item that the real LeRobotDataset gives, as arrays in OUT."""

import sys

import offline  # noqa: F401

# isort: split
import numpy as np
from lerobot.datasets.lerobot_dataset import LeRobotDataset

root, out, backend = sys.argv[1:]
dataset = LeRobotDataset("local/made", root=root, video_backend=backend)
# In random order, as in training, so that each frame needs a seek.
items = {int(row): dataset[int(row)] for row in np.random.default_rng(0).permutation(len(dataset))}
arrays = {key: np.array([np.asarray(items[row][key]) for row in sorted(items)]) for key in items[0]}
for key in dataset.meta.camera_keys:
    arrays[key] = (arrays[key] * 255).round().astype(np.uint8).transpose(0, 2, 3, 1)

offsets = {"action": [step / dataset.fps for step in range(3)]}
chunked = LeRobotDataset("local/made", root=root, video_backend=backend, delta_timestamps=offsets)
arrays["padded"] = np.array([chunked[row]["action_is_pad"].numpy() for row in range(len(chunked))])
np.savez(out, **arrays, fps=dataset.fps, **{f"action {name}": v for name, v in dataset.meta.stats["action"].items()})
