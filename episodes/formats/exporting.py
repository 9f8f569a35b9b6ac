"""What every writer is given: episodes with one row per action, and a frame of each camera in every row."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from episodes.formats.exported import Exported
from episodes.quality_flags import NOT_FINITE
from rollyard.policy.observation import resize_with_padding
from rollyard.recording import EpisodeInfo, Recording
from rollyard.specs import Specs

Frames = Iterator[dict[str, np.ndarray]]  # camera → pixels, for step 0, 1, …


class ExportError(ValueError):
    """These episodes cannot be written in the chosen way."""


@dataclass(frozen=True)
class Contents:
    """What all the episodes share. No format lets a column exist in only some of them."""

    name: str
    specs: Specs  # with only the cameras to write
    has_rewards: bool
    has_outcomes: bool
    # If noise or clipping made labels and executed actions differ, this column holds the ones not exported as `action`.
    other_action: str | None = None
    lossy_frames: bool = False

    def note(self, camera_keys: Mapping[str, str], state_key: str, action_key: str) -> str:
        """`Exported` as JSON. `camera_keys` maps each camera to its key."""
        return Exported(
            cameras={camera_keys[name]: name for name in self.specs.camera_names},
            state_key=state_key if self.specs.state.size else None,
            action_key=action_key,
            state=self.specs.state,
            action=self.specs.action,
            control_dt=self.specs.control_dt,
            lossy_frames=self.lossy_frames,
        ).model_dump_json(indent=2)


@dataclass(frozen=True)
class Demo:
    """Row t holds the observation before action t. The final observation has no row."""

    info: EpisodeInfo
    states: np.ndarray
    actions: np.ndarray
    other_actions: np.ndarray  # the executed ones if `actions` are labels, and else the labels
    rewards: np.ndarray | None
    sim_states: np.ndarray | None
    frames: Frames  # can be read once

    @classmethod
    def of(cls, recording: Recording, frames: Frames, *, labels: bool) -> "Demo":
        steps, sim_states = recording.info.steps, recording.column("sim_state")
        return cls(
            info=recording.info,
            states=recording.states[:steps],
            actions=recording.labels if labels else recording.actions,
            other_actions=recording.actions if labels else recording.labels,
            rewards=recording.column("reward"),
            sim_states=None if sim_states is None else sim_states[:steps],
            frames=frames,
        )

    @property
    def is_last(self) -> np.ndarray:
        return np.arange(self.info.steps) == self.info.steps - 1


def survey(
    name: str, specs: Specs, recordings: Iterable[Recording], warn: Callable[[str], None], *, labels: bool = True
) -> Contents:
    """Finds the columns that every episode can fill, and warns of what is lost or doubtful."""
    counts: Counter[str] = Counter()
    for recording in recordings:
        info = recording.info
        counts.update(
            episodes=1,
            rewards=recording.column("reward") is not None,
            outcomes=info.outcome is not None,
            lossy=info.lossy_frames and bool(specs.cameras),
            not_finite=NOT_FINITE in info.flaws,
            two_actions=not np.array_equal(recording.labels, recording.actions, equal_nan=True),
        )
    total = counts["episodes"]
    for column in ("rewards", "outcomes"):
        if 0 < counts[column] < total:
            warn(f"Only {counts[column]:,} of the {total:,} episodes have {column}, so the export has none.")
    if counts["lossy"]:
        warn(f"The frames of {counts['lossy']:,} of the {total:,} episodes had passed through a lossy codec already.")
    if counts["not_finite"]:
        warn(f"There is NaN or infinity in {counts['not_finite']:,} of the {total:,} episodes. It is written as it is.")
    # Neither name begins with `action`, since LeRobot takes every such column for an output of the policy.
    other = "executed_action" if labels else "label_action"
    return Contents(
        name,
        specs,
        has_rewards=counts["rewards"] == total,
        has_outcomes=counts["outcomes"] == total,
        other_action=other if counts["two_actions"] else None,
        lossy_frames=bool(counts["lossy"]),
    )


def with_cameras(specs: Specs, names: Sequence[str]) -> Specs:
    known = dict(zip(specs.camera_names, specs.cameras, strict=True))
    for name in names:
        if name not in known:
            raise ExportError(f"There is no camera '{name}'. The episodes have: {', '.join(known) or 'none'}.")
    return specs.model_copy(update={"cameras": tuple(known[name] for name in names)})


def resized_specs(specs: Specs, side: int | None) -> Specs:
    if side is None:
        return specs
    cameras = tuple(camera.model_copy(update={"height": side, "width": side}) for camera in specs.cameras)
    return specs.model_copy(update={"cameras": cameras})


def resized_frames(frames: Frames, side: int | None) -> Frames:
    """Exactly as training and an observation mapping resize, so that a policy sees the same pixels live."""
    if side is None:
        return frames
    return ({camera: resize_with_padding(pixels, side) for camera, pixels in images.items()} for images in frames)


def require_even_sizes(specs: Specs) -> None:
    """Padding would change the shape that a policy is trained on."""
    for camera in specs.cameras:
        if camera.height % 2 or camera.width % 2:
            raise ExportError(
                f"Lossy video needs even sizes, and the camera '{camera.name}' is {camera.width} × {camera.height}. "
                "Choose lossless frames."
            )


def sparse_cameras(info: EpisodeInfo, cameras: Sequence[str]) -> list[str]:
    """The cameras that lack a frame at some step."""
    return [name for name in cameras if info.frame_steps.get(name, [])[: info.steps] != list(range(info.steps))]


def recorded_frames(recording: Recording, cameras: Sequence[str]) -> Frames:
    steps = recording.info.steps
    if sparse := sparse_cameras(recording.info, cameras):
        raise ExportError(f"{recording.folder} lacks frames of {', '.join(sparse)}.")
    streams = {name: recording.frames(name, stop=steps) for name in cameras}
    for _ in range(steps):
        yield {name: next(stream)[1] for name, stream in streams.items()}


def image_keys(cameras: Sequence[str]) -> dict[str, str]:
    """Camera → its key beside `state`, in RLDS and HDF5, whose readers tell a camera by such an ending."""
    keys = {name: name if "image" in name or name.endswith("rgb") else f"{name}_image" for name in cameras}
    # `front` beside `front_image` keeps its own name, which `state` cannot. No camera's name begins with `_`.
    return {name: key if key not in keys else "_state_image" if name == "state" else name for name, key in keys.items()}
