"""Pairs a dataset's cameras with the camera slots of the LeRobot checkpoint that a training starts from."""

from collections.abc import Mapping, Sequence
from typing import Any


def camera_slots(features: Mapping[str, Any]) -> list[str]:
    """The keys of a policy's image inputs. Its `empty_cameras` are always blank."""
    return [key for key, each in features.items() if len(each.shape) == 3 and "empty_camera" not in key]


def rename_map(cameras: Sequence[str], slots: Sequence[str]) -> dict[str, str]:
    """A camera takes the slot of its own name. The others take the remaining slots, in order."""
    named = {camera: camera for camera in cameras if camera in slots}
    others, free = [each for each in cameras if each not in named], [each for each in slots if each not in named]
    if free and len(others) > len(free):
        raise SystemExit(
            f"The checkpoint to start from takes the cameras {_listed(slots)}, and the dataset has more: "
            f"{_listed(cameras)}. Choose {len(slots)} of them under `cameras`, in that order."
        )
    return named | dict(zip(others, free, strict=False))


def _listed(keys: Sequence[str]) -> str:
    return ", ".join(key.rpartition(".")[2] for key in keys)
