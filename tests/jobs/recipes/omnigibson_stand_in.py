"""Stands in for the few helpers that openpi-comet imports from OmniGibson. Run as a script, it writes demonstrations.

Every module of the package is this one. The dataset's classes are the fork's own.
"""

import importlib
import json
import logging
import sys
from pathlib import Path

import av
import numpy as np
import pandas as pd
import torch

for _module in ["utils", "utils.ui_utils", "learning", "learning.datas", "learning.utils"] + [
    f"learning.utils.{each}_utils" for each in ("eval", "lerobot", "obs")
]:
    sys.modules[f"omnigibson.{_module}"] = sys.modules[__name__]

_CAMERAS, _STEPS = ("head", "left_wrist", "right_wrist"), 40
_VIDEO = "videos/task-{episode_chunk:04d}/{video_key}/episode_{episode_index:08d}.mp4"
_SPANS = {
    "arm_left_qpos": (158, 165),
    "gripper_left_qpos": (193, 195),
    "arm_right_qpos": (197, 204),
    "gripper_right_qpos": (232, 234),
    "trunk_qpos": (236, 240),
    "base_qvel": (253, 256),
}
PROPRIOCEPTION_INDICES = {"R1Pro": {name: slice(*span) for name, span in _SPANS.items()}}
ROBOT_CAMERA_NAMES = {"R1Pro": dict.fromkeys(_CAMERAS)}
TASK_NAMES_TO_INDICES = {"turning_on_radio": 0}
create_module_logger = logging.getLogger
decode_video_frames = instance_id_to_instance = None  # the fork's configs for RGB call neither


def __getattr__(name):
    if name.startswith("Behavior"):
        return getattr(importlib.import_module("behavior.learning.datas.dataset"), name)
    raise AttributeError(name)


def aggregate_stats(episodes):
    return {
        feature: {name: np.mean([each[feature][name] for each in episodes], 0) for name in found}
        for feature, found in episodes[0].items()
    }


def hf_transform_to_torch(rows):
    return {name: [torch.tensor(value) for value in values] for name, values in rows.items()}


def _frames(data_path, task_id, camera_id, demo_id, start_idx, **_):
    key = f"observation.images.rgb.{camera_id}"
    path = Path(data_path, _VIDEO.format(episode_chunk=task_id, video_key=key, episode_index=int(demo_id)))
    with av.open(str(path)) as video:
        frames = [frame.to_ndarray(format="rgb24") for frame in video.decode(video=0)]
    yield from torch.from_numpy(np.stack(frames[start_idx:])).movedim(-1, 1)[:, None]


OBS_LOADER_MAP = {"rgb": _frames}


def write_demonstrations(root):
    """Two episodes of one task, in the folders of the 2025 challenge."""

    def place(name):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        return root / name

    random, episodes, statistics = np.random.default_rng(0), [], []
    info = {
        "codebase_version": "v2.1",
        "fps": 30,
        "chunks_size": 10000,
        "data_path": "data/task-{episode_chunk:04d}/episode_{episode_index:08d}.parquet",
        "metainfo_path": "meta/episodes/task-{episode_chunk:04d}/episode_{episode_index:08d}.json",
        "video_path": _VIDEO,
        "features": {f"observation.images.rgb.{name}": {"dtype": "video", "shape": [32, 32, 3]} for name in _CAMERAS},
    }
    for index in (10, 20):
        at = {"episode_chunk": 0, "episode_index": index}
        vectors = {
            "observation.state": np.arange(256) + random.uniform(0, _STEPS, (_STEPS, 256)),
            "action": random.uniform(-0.5, 0.5, (_STEPS, 23)),
        }
        columns = {name: list(values.astype(np.float32)) for name, values in vectors.items()}
        columns |= {"timestamp": np.arange(_STEPS) / 30, "episode_index": index, "task_index": 0}
        pd.DataFrame(columns | {"observation.task_info": 0.0}).to_parquet(place(info["data_path"].format(**at)))
        place(info["metainfo_path"].format(**at)).write_text("{}")
        place(f"annotations/task-0000/episode_{index:08d}.json").write_text("{}")
        for key in info["features"]:
            with av.open(str(place(_VIDEO.format(video_key=key, **at))), "w") as video:
                stream = video.add_stream("libx264", 30, width=32, height=32)
                for pixels in random.integers(256, size=(_STEPS, 32, 32, 3), dtype=np.uint8):
                    video.mux(stream.encode(av.VideoFrame.from_ndarray(pixels)))
                video.mux(stream.encode())
        episodes.append({"episode_index": index, "tasks": ["Turn on the radio."], "length": _STEPS})
        statistics.append({"episode_index": index, "stats": {name: _spread(each) for name, each in vectors.items()}})
    tasks = [{"task_index": 0, "task_name": "turning_on_radio", "task": "Turn on the radio."}]
    for name, rows in {"tasks": tasks, "episodes": episodes, "episodes_stats": statistics}.items():
        place(f"meta/{name}.jsonl").write_text("\n".join(map(json.dumps, rows)))
    place("meta/info.json").write_text(json.dumps(info))


def _spread(values):
    low, high = np.quantile(values, [0.01, 0.99], 0)
    found = {"mean": values.mean(0), "std": values.std(0), "q01": low, "q99": high}
    return {name: each.tolist() for name, each in found.items()}


if __name__ == "__main__":
    write_demonstrations(Path(sys.argv[1]))
