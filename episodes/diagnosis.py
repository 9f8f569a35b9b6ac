"""How far an episode got, and why it failed, from its events and positions alone.

Failures run to the step limit, so nothing that merely becomes likelier with time can be a cause.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from episodes import causes
from rollyard.env import events
from rollyard.recording import EpisodeInfo

Cause = tuple[str, int | None]

_UNMOVED = 0.03  # m: a hand that stays this near its start never got going
_LEFT_BEHIND = 0.04  # m by which the hand has drawn away from an object since it moved it
_WORSE = 0.01  # m further from the goal than at the start
_OFF_COURSE = 0.05  # m from the straight way to the goal
_ARC = 0.27  # of that way's length: the handle of a door that swings through 110° strays this far
_LAST_SHARE, _STILL_CLOSING = 0.1, 0.1  # in the last tenth of the episode, a tenth of the gap was closed
_LEAST_PROGRESS, _SETBACK = 0.01, 0.05  # m
_NUDGE, _NUDGE_SHARE = 0.06, 0.4  # m, and of its way: a smaller move than both is none to speak of
_RAISED = 0.035  # m: less than this is not seen as a lift
_DRAWING_AWAY = 0.001  # m in a step
# By the stage that was not reached.
_MISSED = {
    events.SEEN: causes.NEVER_SEEN,
    events.APPROACHED: causes.NEVER_NEAR,
    events.TOUCHED: causes.NOT_MOVED,
    events.GRASPED: causes.NOT_PICKED_UP,
    events.LIFTED: causes.NOT_PICKED_UP,
    events.MOVED: causes.NOT_MOVED,
    events.USED_TOOL: causes.MISSED_GOAL,
}
_ENDINGS = (events.PLACED, events.FINISHED, events.SUCCEEDED)


def diagnosis(info: EpisodeInfo, positions: Mapping[str, np.ndarray], goal_met: Sequence[bool]) -> dict[str, Any]:
    """`stage`, `cause` and `cause_step`. An error has a stage, but no cause: it says nothing about the policy."""
    if not info.stages:
        return {}
    if info.outcome == "success":
        return {"stage": events.SUCCEEDED}
    happened = {name for _, name in info.events}
    passed = max((place for place, stage in enumerate(info.stages[:-1], 1) if stage in happened), default=0)
    stage = info.stages[passed - 1] if passed else events.STARTED
    if info.outcome != "failure":
        return {"stage": stage}
    cause, step = (causes.SOLVED_AT_RESET, None) if info.solved_at_reset else _Failure(info, passed, positions).cause()
    if (met := np.flatnonzero(goal_met)).size and cause != causes.DROPPED:
        cause, step = causes.UNDONE, int(met[-1]) + 2  # the first observation in which it no longer held
    return {"stage": stage, "cause": cause, "cause_step": step}


class _Failure:
    """The part of the task at which an episode failed."""

    def __init__(self, info: EpisodeInfo, passed: int, positions: Mapping[str, np.ndarray]) -> None:
        self._missing, self._stages = info.stages[passed], {events.unnumbered(stage)[0] for stage in info.stages}
        self._furthest, self._steps = info.stages[passed - 1] if passed else events.STARTED, info.steps
        done = [stage for stage in info.stages[:passed] if events.unnumbered(stage)[0] in _ENDINGS]
        self._began = began = min((step for step, name in info.events if name in done[-1:]), default=0)
        self._events = [(step, events.unnumbered(name)[0]) for step, name in info.events if step > began]
        self._hand, self._object, self._goal = map(positions.get, (events.HAND, events.OBJECT, events.GOAL))

    def cause(self) -> Cause:
        return self._mishap() or (self._shortfall(), None)

    def _mishap(self) -> Cause | None:
        """Something that went wrong at one moment, and was not made good."""
        regained = [events.LIFTED] if events.LIFTED in self._stages else [events.GRASPED, events.MOVED]
        if (step := self._since(events.DROPPED, *regained)) and not self._stayed_down():
            return causes.DROPPED, step
        if step := self._since(events.FELL):
            return causes.KNOCKED_OFF, step
        found = [events.APPROACHED] if events.SEEN in self._stages else [events.GRASPED, events.LIFTED, events.MOVED]
        if step := self._since(events.WRONG_OBJECT, *found):
            return causes.WRONG_OBJECT, step
        if not (self._last(events.LIFTED) and self._stages & {events.GRASPED, events.FINISHED}):
            step = self._last(events.RELEASED)
            moved = self._last(events.MOVED) and self._where_it_went() == causes.STOPPED_SHORT
            return (causes.LOST_HOLD, self._parting(step)) if step and moved and self._left_behind(step) else None
        if (step := self._since(events.RELEASED, events.LIFTED)) and not self._stayed_down():
            return causes.MISPLACED if self._share_left(step) < 0.5 else causes.DROPPED, self._parting(step)
        return None

    def _shortfall(self) -> str:
        """Nothing went wrong at any one moment, so the cause is what it did not achieve."""
        missing, part = events.unnumbered(self._missing)
        if part == 1 and self._never_moved():
            return causes.STALLED
        if self._is_closing_in() or self._has_just_advanced():
            return causes.TOO_SLOW
        if missing == events.TOUCHED and events.GRASPED in self._stages:
            return causes.NOT_PICKED_UP
        if events.LIFTED in self._stages and self._last(events.LIFTED) and self._stayed_down():
            return causes.NOT_PICKED_UP
        if missing in _MISSED:
            return _MISSED[missing]
        if missing not in _ENDINGS:
            return causes.NEVER + self._missing
        if self._last(events.MOVED) and not self._last(events.LIFTED):
            return self._where_it_went()
        if events.unnumbered(self._furthest)[0] in _MISSED:
            return causes.MISSED_GOAL
        return causes.UNFINISHED if missing == events.SUCCEEDED else causes.NEVER + self._missing

    def _last(self, *names: str) -> int:
        """The step of the last such event, or 0."""
        return max((step for step, name in self._events if name in names), default=0)

    def _since(self, mishap: str, *recoveries: str) -> int:
        """The step of the first `mishap` that none of the `recoveries` follows, or 0."""
        recovered = self._last(*recoveries)
        return min((step for step, name in self._events if name == mishap and step >= recovered), default=0)

    def _never_moved(self) -> bool:
        if self._hand is None:
            return {name for _, name in self._events} == {events.STALLED}
        return bool(np.linalg.norm(self._hand - self._hand[0], axis=1).max() < _UNMOVED)

    def _is_closing_in(self) -> bool:
        """Whether the gap that matters was smaller than ever at the end, and still closing."""
        if self._object is None:
            gaps = _gaps(self._hand, self._goal)
        elif self._last(events.MOVED, events.LIFTED):
            gaps = _gaps(self._object, self._goal)
        else:
            gaps = None if self._last(events.TOUCHED) else _gaps(self._hand, self._object)
        if gaps is None:
            return False
        gaps = gaps[max(self._began, self._last(events.MOVED, events.LIFTED)) :]
        if (gaps - np.minimum.accumulate(gaps)).max() > _SETBACK:  # so this is a second try
            return False
        earlier = gaps[: -max(1, round(_LAST_SHARE * len(gaps)))].min(initial=gaps[0])
        return bool(earlier - gaps[-1] > max(_LEAST_PROGRESS, _STILL_CLOSING * earlier))

    def _has_just_advanced(self) -> bool:
        """Whether it took hold of the object only as time ran out."""
        reached = min((step for step, name in self._events if name == events.unnumbered(self._furthest)[0]), default=0)
        return bool(self._last(events.GRASPED)) and reached > (1 - _LAST_SHARE) * self._steps

    def _stayed_down(self) -> bool:
        if self._object is None:
            return False
        return bool(0 < np.ptp(self._object[self._before_touch() :, 2]) < _RAISED)  # 0 in a flat world

    def _parting(self, step: int) -> int:
        """A release is reported once it has lasted. This is where the hand began to draw away."""
        if (gaps := _gaps(self._hand, self._object)) is not None:
            while step > 1 and gaps[step] - gaps[step - 1] > _DRAWING_AWAY:
                step -= 1
        return step

    def _left_behind(self, step: int) -> bool:
        if (gaps := _gaps(self._hand, self._object)) is None:
            return False
        return bool(gaps[-1] - gaps[min(self._last(events.MOVED), step)] > _LEFT_BEHIND)

    def _before_touch(self) -> int:
        """The last step before the first touch: one step can press a button half way."""
        return min((step - 1 for step, name in self._events if name == events.TOUCHED), default=0)

    def _share_left(self, step: int) -> float:
        """Of the object's horizontal way to the goal."""
        if self._object is None or self._goal is None:
            return 1.0
        gaps = np.linalg.norm((self._object - self._goal)[:, :2], axis=1)
        return float(gaps[step] / max(gaps[self._before_touch()], _WORSE))

    def _where_it_went(self) -> str:
        """The cause for an object that was pushed, pulled or turned."""
        if self._object is None or self._goal is None:
            return causes.STOPPED_SHORT
        path = self._object[self._before_touch() :] - self._object[self._before_touch()]
        way = self._goal[-1] - self._object[self._before_touch()]
        length = float(np.linalg.norm(way))
        shifts, nudge = np.linalg.norm(path, axis=1), min(_NUDGE, _NUDGE_SHARE * length)
        if shifts[-1] < nudge and shifts.max() < 1.5 * nudge:  # a button springs back
            return causes.NOT_MOVED
        if np.linalg.norm(way - path[-1]) > length + _WORSE:
            return causes.WRONG_WAY
        nearest = way * np.clip(path[-1] @ way / max(length**2, 1e-12), 0, 1)
        strayed = np.linalg.norm(path[-1] - nearest) > max(_OFF_COURSE, _ARC * length)
        return causes.MISSED_GOAL if strayed else causes.STOPPED_SHORT


def _gaps(one: np.ndarray | None, other: np.ndarray | None) -> np.ndarray | None:
    return None if one is None or other is None else np.linalg.norm(one - other, axis=1)
