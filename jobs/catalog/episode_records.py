"""The database's summary of a recording."""

import math
from pathlib import Path

import numpy as np

from episodes.quality_flags import LARGEST_REWARD
from jobs.models import Episode
from policies.action_checks import OUT_OF_BOUNDS
from rollyard.policy.openpi import PREFIX_Z
from rollyard.recording import EpisodeInfo, Recording

_COPIED = {"task", "start_hash", "score", "solved_at_reset", "steps", "content_hash", "flaws", "lossy_frames"}
_COPIED |= {"perturb", "stages", "stage", "cause", "cause_step", "object_start"}


def episode_record(info: EpisodeInfo, **fields: object) -> Episode:
    """Returns an unsaved Episode. `fields` hold its run, path, bytes and return, and its index if it has no key."""
    cameras = [name for name in (info.specs.camera_names if info.specs else ()) if info.frame_steps.get(name)]
    summary = {
        **(info.key.model_dump() if info.key else {}),
        **info.model_dump(include=_COPIED),
        "error": info.error.replace("\0", ""),  # it may come from any server, and PostgreSQL stores no NUL
        "outcome": info.outcome or "",
        "frames": max(map(len, info.frame_steps.values()), default=0),
        "cameras": cameras,
        "has_latents": PREFIX_Z in info.streams,
        "inference_ms": info.metrics.get("inference_ms"),
        "action_change": info.metrics.get("action_change"),
        "out_of_bounds": int(min(info.steps, max(0, info.metrics.get(OUT_OF_BOUNDS, 0)))),  # an import may say anything
    }
    return Episode(**summary | fields)


def total_reward(folder: Path) -> float | None:
    """The return of the recording in `folder`. It has none if it ended in an error, or lacks a reward for some step."""
    recording = Recording(folder)
    if recording.info.outcome == "error":
        return None
    if not recording.info.steps:
        return 0.0
    rewards = recording.column("reward")
    if rewards is None or rewards.size != recording.info.steps or rewards.dtype.kind not in "fiub":
        return None
    rewards = rewards.astype(np.float64).ravel()
    return math.fsum(rewards) if np.all(np.abs(rewards) <= LARGEST_REWARD) else None  # an import may hold NaN
