"""The events between the hand and one body."""

import math
from typing import Any

from rollyard.env import events
from simulators.stages.contacts import FINGERS, ROBOT, SUPPORT, Contacts, Outline
from simulators.stages.parts import Part
from simulators.stages.triggers import SETTLE_SECONDS, Trigger, steps_in

NEAR_POINT, NEAR = 0.125, 0.04  # m from the body's point, such as its handle, or from the box around it
_LEEWAY = 0.04  # m beyond those, at which the hand has left again
_UNDER_WAY = 0.02  # m from the hand's start. Until then, whatever it touches has come to it
GRASP_SECONDS = 0.1
_CLEAR, _HIGH = 0.005, 0.05  # m above where it lay: lifted if it is held and touches nothing, and lifted in any case
_SHIFT = 0.02  # m: a loose object has moved
_TRAVEL = 0.1  # of its joint's range: a mechanism has moved
_UNLIMITED_RANGE = 1.5  # rad, taken for a dial
_FALLING = 0.35  # m/s, both in the room and away from the hand. Free fall is this fast after 6 mm
_CARRIED = 0.03  # m from where it lay. What slips out sooner was never carried, and so not dropped
_BELOW, _FAR_FROM_GOAL = 0.06, 0.15  # m: it has fallen off when it is this far below both its start and its goal
_SLIDE, _HINGE = 2, 3  # MuJoCo's types of joint


class Joint:
    """The one joint of a mechanism, such as a door, a drawer or a button."""

    def __init__(self, model: Any, data: Any, body: int) -> None:
        joint = model.body_jntadr[body]
        self._qpos, self._address = data.qpos, int(model.jnt_qposadr[joint])
        low, high = model.jnt_range[joint].tolist()
        self._travel = _TRAVEL * (min(high - low, _UNLIMITED_RANGE) or _UNLIMITED_RANGE)
        self.mark()

    @staticmethod
    def drives(model: Any, body: int) -> bool:
        return bool(model.body_jntnum[body] == 1 and model.jnt_type[model.body_jntadr[body]] in (_SLIDE, _HINGE))

    def mark(self) -> None:
        self._marked = self._qpos.item(self._address)

    def has_moved(self) -> bool:
        return abs(self._qpos.item(self._address) - self._marked) > self._travel


class Handling:
    def __init__(self, model: Any, data: Any, contacts: Contacts, part: Part, control_dt: float) -> None:
        self.part, self._contacts, self.outline = part, contacts, Outline(model, data, part.body)
        self.joint = Joint(model, data, part.body) if Joint.drives(model, part.body) else None
        self._falling = _FALLING * control_dt  # m in a step
        settle = steps_in(SETTLE_SECONDS, control_dt)
        self.touch, self._tool, self.done = Trigger(1, settle), Trigger(1, settle), Trigger(1, settle)
        self._grasp = Trigger(steps_in(GRASP_SECONDS, control_dt), settle)
        self.near = self.lifted = False
        self._ever_touched = self._ever_lifted = self._moved = self._fallen = False
        self._in_hand = False  # it has been grasped or moved since the hand last let go
        self.point = self._start = self._lay = part.point()
        self._hand_height, self._under_way, self._reach = math.nan, False, (NEAR_POINT, NEAR)
        self._table = -math.inf  # its height when it first lay on something
        self._clear = _CLEAR if events.LIFTED in part.stages else _HIGH
        self._hand_start: list[float] = []

    def update(self, hand: list[float]) -> list[str]:
        """What began in this step."""
        began: list[str] = []
        before, self.point = self.point, self.part.point()
        on = self._contacts.on[self.part.body]
        self._under_way = self._under_way or self._has_set_out(hand)
        touching = self._under_way and on & ROBOT != 0
        near = touching or self.touch.on or self._is_near(hand)
        if near and not self.near:
            began.append(events.APPROACHED)
        self.near = near
        if self.touch.fires(touching):
            began.append(events.TOUCHED)
            self._ever_touched = True
        if self._ever_touched:
            if self.joint is None:
                self._follow_loose(began, on, before[2] - self.point[2], self._hand_height - hand[2])
            if self.touch.on and not self._moved and self._has_moved():
                self._moved = True
                self._in_hand |= events.MOVED in self.part.stages
                began.append(events.MOVED)
            if self._in_hand and not self.touch.on:
                began.append(events.RELEASED)
                self._let_go()
        else:  # things settle after a reset, or ride on a belt
            self._lay = self.point
            self._table = self.point[2] if on & SUPPORT else -math.inf
            self._mark()
        self._hand_height = hand[2]
        return began

    def is_placed(self) -> bool:
        """For a part that has no test of its own: it was carried, and now lies at its goal."""
        return self._ever_lifted and self._contacts.on[self.part.body] == SUPPORT and self._is_over_goal()

    def _is_near(self, hand: list[float]) -> bool:
        to_point, to_box = (NEAR_POINT + _LEEWAY, NEAR + _LEEWAY) if self.near else self._reach
        return self._under_way and (math.dist(hand, self.point) < to_point or self.outline.distance(hand) < to_box)

    def _has_set_out(self, hand: list[float]) -> bool:
        """Called from the first step on, since a perturbation may move the hand after the reset."""
        if not self._hand_start:  # a hand that starts near the object must come nearer
            to_point, to_box = math.dist(hand, self.point) - _UNDER_WAY, self.outline.distance(hand) - _UNDER_WAY
            self._hand_start, self._reach = hand, (min(NEAR_POINT, to_point), min(NEAR, to_box))
        return math.dist(hand, self._hand_start) > _UNDER_WAY

    def _follow_loose(self, began: list[str], on: int, sunk: float, hand_sunk: float) -> None:
        part, height = self.part, self.point[2]
        pinched = on & FINGERS == FINGERS and (self._grasp.on or self._contacts.pinch(part.body))
        rise = height - self._lay[2]
        borne = pinched and not on & SUPPORT and rise > self._clear
        if self._grasp.fires(pinched, at_once=borne):
            began.append(events.GRASPED)
            self._in_hand = True
        if self.lifted:
            falls = not pinched and min(sunk, sunk - hand_sunk) > self._falling
            if falls and math.dist(self.point, self._lay) > _CARRIED:
                began.append(events.RELEASED if self._is_over_goal() else events.DROPPED)
                self._let_go()
        elif on & ROBOT and sunk <= 0:
            if borne or (rise > _HIGH and events.LIFTED in part.stages):  # as when it hangs from one finger
                began.append(events.LIFTED)
                self.lifted = self._ever_lifted = self._in_hand = True
        elif on == SUPPORT:
            self._lay = self.point
        if part.tool_target is not None:
            in_use = self.lifted and self._contacts.between(part.body, part.tool_target)
            if self._tool.fires(in_use):
                began.append(events.USED_TOOL)
        if on & SUPPORT and self._table == -math.inf:
            self._table = height
        if height < self._table - _BELOW and not (self._fallen or on & ROBOT):
            goal = part.goal()
            if height < goal[2] - _BELOW and math.dist(self.point, goal) > _FAR_FROM_GOAL:
                self._fallen = True
                began.append(events.FELL)

    def _mark(self) -> None:
        self._start = self.point
        if self.joint:
            self.joint.mark()

    def _has_moved(self) -> bool:
        return self.joint.has_moved() if self.joint else math.dist(self.point, self._start) > _SHIFT

    def _is_over_goal(self) -> bool:
        return math.dist(self.point[:2], self.part.goal()[:2]) < self.part.goal_radius

    def _let_go(self) -> None:
        """From here on, it can be grasped, lifted and moved again."""
        self._grasp.clear()
        self.lifted = self._in_hand = False
        self._lay = self.point
        if not self.touch.on:
            self._moved = False
            self._mark()
