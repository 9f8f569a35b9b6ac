"""Factors that take away what one camera shows, or all."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from pydantic import TypeAdapter, ValidationError

from rollyard.specs import StreamName
from simulators.perturbations.effect import Effect, Source
from simulators.perturbations.factor import CAMERA, BadCondition, Factor, Input, Level, Testbed

ALL, NONE = "all", "none"
_CAMERA_NAME = TypeAdapter(StreamName)


def _named(level: str, cameras: Sequence[str], owner: str) -> Sequence[str]:
    if level in (ALL, NONE):
        return cameras if level == ALL else ()
    if found := [each for each in cameras if each == level] or [c for c in cameras if c.lower() == level.lower()]:
        return found[:1]
    raise BadCondition(f"{owner} has no camera '{level}'. It has {', '.join(cameras) or 'none'}")


class _Freeze(Effect):
    def stilled(self, cameras: Sequence[str]) -> Sequence[str]:
        self.cameras = _named(self.level, cameras, "This episode")
        return self.cameras


class _Blank(_Freeze):
    def image(self, pixels: np.ndarray, camera: str, step: int) -> np.ndarray:
        return np.zeros_like(pixels) if camera in self.cameras else pixels


class _Swap(_Freeze):
    def prepare(self, source: Source) -> None:
        self._others = source.frames_of_another_episode(self.random())

    def image(self, pixels: np.ndarray, camera: str, step: int) -> np.ndarray:
        return self._others[camera] if camera in self.cameras else pixels


@dataclass(frozen=True, kw_only=True)
class CameraFactor(Factor):
    """Its level is the name of a camera, or `all`."""

    unit: str = "camera"
    neutral: str = NONE
    done: str  # ends its phrase
    plausible: bool  # the camera still shows something that training may have shown

    def level(self, text: str) -> str:
        try:
            return (text.lower() or ALL) if text.lower() in ("", ALL, NONE) else _CAMERA_NAME.validate_python(text)
        except ValidationError as error:
            raise BadCondition(f"takes the name of one camera, or {ALL}, not '{text[:30]}'") from error

    def grid(self, testbed: Testbed) -> Sequence[Level]:
        return testbed.cameras if testbed.cameras and len(testbed.cameras) <= 3 else [ALL]

    def phrase(self, level: Level) -> str:
        which = {ALL: "every", NONE: "no"}.get(str(level), f"the {level}")
        return f"With {which} camera {self.done}"

    def replaces(self, level: Level) -> Input | None:
        return Input(CAMERA, str(level)) if self.plausible and level != NONE else None

    def removes(self, level: Level) -> Input | None:
        return None if self.plausible or level == NONE else Input(CAMERA, str(level))

    def obstacle(self, testbed: Testbed) -> str | None:
        return None if testbed.cameras is None or testbed.cameras else f"{testbed.name} has no camera."

    def fitted(self, level: Level, testbed: Testbed) -> Level:
        if testbed.cameras is None or level in (ALL, NONE):
            return level
        return _named(str(level), testbed.cameras, testbed.name)[0]

    def may_still(self, level: Level, camera: str) -> bool:
        return str(level).lower() in (ALL, camera.lower())


FREEZE = CameraFactor(
    title="Frozen camera",
    description="The camera keeps showing its first frame.",
    done="frozen",
    plausible=True,
    effect=_Freeze,
)
BLANK = CameraFactor(
    title="Blank camera", description="The camera shows black.", done="blank", plausible=False, effect=_Blank
)
SWAP = CameraFactor(
    title="Swapped camera",
    description="The camera keeps showing the first frame of another episode of the task.",
    done="stuck on a frame of another episode",
    plausible=True,
    effect=_Swap,
)
