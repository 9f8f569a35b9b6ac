"""Reads a MolmoSpaces benchmark folder as plain data, in the package's own order. Needs no part of that package."""

import json
import math
import re
from pathlib import Path
from typing import Any

from rollyard.env import protocol
from rollyard.env.resets import listed

Episode = dict[str, Any]

TASK = "episodes"  # one task, whose initial states are the benchmark's episodes
STEP_MS = 66
CAMERAS = {  # in the order of preference
    "exterior": ("droid_shoulder_light_randomization", "randomized_zed2_analogue_1", "exo_camera_1"),
    "wrist": ("wrist_camera_zed_mini", "wrist_camera"),
}
_REQUIRED = ("house_index", "scene_dataset", "robot", "img_resolution", "task", "language")


def read_episodes(folder: Path) -> list[Episode]:
    if not folder.is_dir():
        raise ValueError(f"There is no folder {folder}")
    if (single := folder / "benchmark.json").exists():
        episodes = _read(single)
    else:  # sorted as text, as the package does: 10 comes before 2
        episodes = [
            _read(path) for house in sorted(folder.glob("house_*")) for path in sorted(house.glob("episode_*.json"))
        ]
    if not isinstance(episodes, list) or not episodes:
        raise ValueError(f"{folder} holds no list of episodes in benchmark.json, and no house_*/episode_*.json")
    for number, episode in enumerate(episodes):
        if missing := [name for name in _REQUIRED if not isinstance(episode, dict) or episode.get(name) is None]:
            raise ValueError(f"Episode {number} in {folder} lacks {', '.join(missing)}")
    return episodes


def selected(text: str, count: int) -> list[int]:
    """The episode numbers in a text such as `0-4, 9`. An empty text means all."""
    numbers: list[int] = []
    for part in listed(text):
        if not (found := re.fullmatch(r"([0-9]{1,9})(?:\s*[-–]\s*([0-9]{1,9}))?", part)):
            raise ValueError(f"'{part}' is no number or range, such as 0-4")
        first, last = int(found[1]), int(found[2] or found[1])
        if not first <= last < count:
            raise ValueError(f"'{part}' is not within the episodes 0-{count - 1}")
        numbers += range(first, last + 1)
    return list(dict.fromkeys(numbers or range(count)))


def horizon(episodes: list[Episode]) -> int | None:
    """The step limit, or None unless all episodes give the same duration."""
    first, *others = (episode["task"].get(protocol.HORIZON_SECONDS) for episode in episodes)
    if first is None or any(other != first for other in others):
        return None
    if type(first) not in (int, float) or not math.isfinite(first) or round(first * 1000 / STEP_MS) < 1:
        raise ValueError(f"{protocol.HORIZON_SECONDS} must be a finite number of at least one step, not {first!r}")
    return round(first * 1000 / STEP_MS)


def cameras(episode: Episode, config: dict[str, Any]) -> dict[str, str]:
    """Our name → the episode's."""
    there, chosen = [camera["name"] for camera in episode.get("cameras") or ()], {}
    for role, variants in CAMERAS.items():
        wanted = variants if config[role] == "first_found" else (config[role],)
        if not (found := [name for name in wanted if name in there]):
            raise ValueError(f"An episode has no camera {' or '.join(wanted)}, only {', '.join(there) or 'none'}")
        chosen[role] = found[0]
    return chosen


def _read(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise ValueError(f"Cannot read {path}: {error}") from error
