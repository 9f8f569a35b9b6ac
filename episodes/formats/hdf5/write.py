"""Writes one HDF5 file in robomimic's layout."""

import json
from collections.abc import Iterable
from pathlib import Path

import h5py
import numpy as np

from episodes.formats import exported
from episodes.formats.exporting import Contents, Demo, image_keys


def write_hdf5(folder: Path, contents: Contents, demos: Iterable[Demo]) -> Path:
    """Returns the file."""
    folder.mkdir(parents=True, exist_ok=True)
    path, specs = folder / f"{contents.name}.hdf5", contents.specs
    with h5py.File(path, "w") as file:
        data = file.create_group("data", track_order=True)  # or `demo_10` is listed before `demo_2`
        total = 0
        for number, demo in enumerate(demos):
            _write_demo(data.create_group(f"demo_{number}"), contents, demo)
            total += demo.info.steps
        # robomimic insists on these three keys. No type of its own fits, so it cannot roll out from this file.
        environment = {"env_name": contents.name, "type": None, "env_kwargs": {"control_freq": 1 / specs.control_dt}}
        data.attrs.update(
            total=total,
            env_args=json.dumps(environment),
            state_names=json.dumps(specs.state.names),
            action_names=json.dumps(specs.action.names),
        )
        cameras = {name: f"obs/{key}" for name, key in image_keys(specs.camera_names).items()}
        data.attrs[exported.ATTRIBUTE] = contents.note(cameras, "obs/state", "actions")
    return path


def _write_demo(group: h5py.Group, contents: Contents, demo: Demo) -> None:
    info = demo.info
    group.attrs["num_samples"] = info.steps
    group.attrs["task"] = _storable(info.task)
    group["language"] = _storable(info.prompt)  # where KinDER's builders look for it
    if info.prompts:
        group["language_per_step"] = [_storable(info.prompt_at(step)) for step in range(info.steps)]
    group["actions"], group["dones"] = demo.actions, demo.is_last.astype(np.int64)
    if contents.other_action:
        group[f"{contents.other_action}s"] = demo.other_actions
    if contents.has_rewards:
        group["rewards"] = demo.rewards
    if contents.has_outcomes:
        group.attrs["success"] = info.outcome == "success"
    if demo.sim_states is not None:
        group["states"] = demo.sim_states
    observations = group.create_group("obs")
    if contents.specs.state.size:
        observations["state"] = demo.states
    keys, cameras = image_keys(contents.specs.camera_names), {}
    for camera in contents.specs.cameras:
        shape = (camera.height, camera.width, 3)
        # A frame to a chunk, since training reads them at random. Every HDF5 library has gzip.
        cameras[camera.name] = observations.create_dataset(
            keys[camera.name], (info.steps, *shape), np.uint8, chunks=(1, *shape), compression=1
        )
    for step, images in enumerate(demo.frames):
        for name, pixels in images.items():
            cameras[name][step] = pixels


def _storable(text: str) -> str | np.ndarray:
    """HDF5 ends a string of variable length at a NUL, so such a text is stored with a fixed length."""
    return np.array(text.encode()) if "\0" in text else text
