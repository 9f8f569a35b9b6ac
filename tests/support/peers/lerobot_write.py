"""ARRAYS ROOT: has the real LeRobotDataset record these rows. `front` becomes video, and `wrist` images."""

import inspect
import sys

import offline  # noqa: F401

# isort: split
import numpy as np
from lerobot.datasets.lerobot_dataset import LeRobotDataset


def main(arrays, root):
    rows = dict(np.load(arrays))
    tasks, ends, features = rows.pop("task"), rows.pop("is_last"), {}
    for key, values in rows.items():
        kind = {"observation.images.front": "video", "observation.images.wrist": "image"}.get(key, "float32")
        names = [f"v{n}" for n in range(values.shape[1])] if kind == "float32" else ["height", "width", "channels"]
        features[key] = {"dtype": kind, "shape": values.shape[1:], "names": names}
    dataset = LeRobotDataset.create("local/made", fps=20, features=features, root=root)
    for row, (task, is_last) in enumerate(zip(tasks.tolist(), ends, strict=True)):
        frame = {key: values[row] for key, values in rows.items()}
        if "task" in inspect.signature(dataset.add_frame).parameters:  # before 0.4
            dataset.add_frame(frame, task=task)
        else:
            dataset.add_frame(frame | {"task": task})
        if is_last:
            dataset.save_episode()
    if hasattr(dataset, "finalize"):
        dataset.finalize()


if __name__ == "__main__":  # LeRobot encodes in subprocesses, which may import this file
    main(*sys.argv[1:])
