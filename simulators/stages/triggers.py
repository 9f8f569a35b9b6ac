"""Turns conditions that hold over many steps into events."""

import math
from collections.abc import Sequence

SETTLE_SECONDS = 0.25  # a condition has cleared once it has been false for this long
_STILL_METRES, _STILL_SECONDS = 0.01, 1.0


def steps_in(seconds: float, control_dt: float) -> int:
    return max(2, round(seconds / control_dt))


class Trigger:
    """Fires when its condition has held for `rise` steps, and can fire again after `fall` steps without it."""

    __slots__ = ("_against", "_fall", "_rise", "on")

    def __init__(self, rise: int = 1, fall: int = 1) -> None:
        self._rise, self._fall, self._against, self.on = rise, fall, 0, False

    def fires(self, condition: bool, *, at_once: bool = False) -> bool:
        if condition == self.on:
            self._against = 0
            return False
        self._against += 1
        if self._against < (self._fall if self.on else self._rise) and not at_once:
            return False
        self.on, self._against = condition, 0
        return condition

    def clear(self) -> None:
        self.on, self._against = False, 0


class Stillness:
    """Fires when a point has stayed where it is for a second."""

    def __init__(self, control_dt: float) -> None:
        self._patience, self._steps = steps_in(_STILL_SECONDS, control_dt), 0
        self._anchor: Sequence[float] = (math.inf,) * 3

    def fires(self, point: Sequence[float]) -> bool:
        if math.dist(point, self._anchor) > _STILL_METRES:
            self._anchor, self._steps = point, 0
        self._steps += 1
        return self._steps == self._patience
