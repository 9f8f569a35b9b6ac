"""Reports the events and positions of one episode in a MuJoCo scene. It changes nothing."""

import math
from collections.abc import Sequence
from typing import Any, Protocol

from rollyard.env import events
from simulators.stages.contacts import Contacts
from simulators.stages.handling import GRASP_SECONDS, NEAR, NEAR_POINT, Handling, Joint
from simulators.stages.parts import REACH, Part, Point, stages_of
from simulators.stages.triggers import SETTLE_SECONDS, Stillness, Trigger, steps_in

_AWAY_FROM_GOAL = 0.16  # m


class Watcher(Protocol):
    @property
    def stages(self) -> Sequence[str]: ...

    def step(self) -> list[str]:
        """What began in the step that has just been simulated."""

    def positions(self) -> dict[str, list[float]]: ...


class ReachWatcher:
    """For a task without an object."""

    stages = REACH

    def __init__(self, hand: Point, goal: Point, control_dt: float) -> None:
        self._hand, self._goal, self._near, self._stillness = hand, goal, Trigger(), Stillness(control_dt)

    def step(self) -> list[str]:
        hand, limit = self._hand(), _AWAY_FROM_GOAL if self._near.on else NEAR_POINT
        began = [events.APPROACHED] if self._near.fires(math.dist(hand, self._goal()) < limit) else []
        return [*began, events.STALLED] if self._stillness.fires(hand) else began

    def positions(self) -> dict[str, list[float]]:
        return {events.HAND: self._hand(), events.GOAL: self._goal()}


class HandlingWatcher:
    """Follows one part at a time: the unfinished one that the hand has last turned to."""

    def __init__(
        self, model: Any, data: Any, hand: Point, fingers: tuple[int, int], parts: Sequence[Part], control_dt: float
    ) -> None:
        self.stages = stages_of(parts)
        self._model, self._data, self._hand = model, data, hand
        self._contacts, self._stillness = Contacts(model, data, fingers), Stillness(control_dt)
        self._parts = [Handling(model, data, self._contacts, part, control_dt) for part in parts]
        self._current, self._number = self._parts[0], 1
        self._own = {body for part in parts for body in (part.body, part.tool_target)}
        self._wrong = Trigger(steps_in(GRASP_SECONDS, control_dt), steps_in(SETTLE_SECONDS, control_dt))
        self._other_joints: dict[int, Joint | None] = {}

    def step(self) -> list[str]:
        hand = self._hand()
        self._contacts.update()
        if len(self._parts) > 1:
            self._choose(hand)
        if began := self._current.update(hand):
            listed = events.MOVED in self.stages  # whatever is carried also moves, which says nothing new
            kept = [event for event in began if listed or event != events.MOVED]
            began = [events.numbered(event, self._number) if event in events.OF_A_PART else event for event in kept]
        for handling in self._parts:
            if handling.done.fires((handling.part.is_done or handling.is_placed)()):
                began.append(events.numbered(self._ending(handling), self._number))
                self._number += len(self._parts) > 1
        if len(self._parts) > 1:
            self._number = min(1 + sum(handling.done.on for handling in self._parts), len(self._parts))
        if self._wrong.fires(not self._own.issuperset(self._contacts.handled) and self._handles_another()):
            began.append(events.WRONG_OBJECT)
        if self._stillness.fires(hand):
            began.append(events.STALLED)
        return began

    def positions(self) -> dict[str, list[float]]:
        part = self._current.part
        return {events.HAND: self._hand(), events.OBJECT: part.point(), events.GOAL: part.goal()}

    def _ending(self, handling: Handling) -> str:
        return events.FINISHED if handling.joint or events.FINISHED in self.stages else events.PLACED

    def _choose(self, hand: list[float]) -> None:
        current = self._current
        if not current.done.on and (current.touch.on or current.lifted):
            return
        if unfinished := [handling for handling in self._parts if not handling.done.on]:
            distance, place = min((each.outline.distance(hand), place) for place, each in enumerate(unfinished))
            if current.done.on or distance < NEAR:
                self._current = unfinished[place]

    def _handles_another(self) -> bool:
        """Brushing past something does not count, and nor does opening a drawer to put the object into it."""
        for body in set(self._contacts.handled) - self._own:
            if body not in self._other_joints:
                driven = Joint.drives(self._model, body)
                self._other_joints[body] = Joint(self._model, self._data, body) if driven else None
            joint = self._other_joints[body]
            if self._contacts.pinch(body) if joint is None else self._current.joint and joint.has_moved():
                return True
        return False
