"""What touches what in a MuJoCo scene, and how far the hand is from a body. It only reads the model and the data."""

import math
from collections import defaultdict
from collections.abc import Sequence
from itertools import product
from typing import Any

import numpy as np

# What a body is in contact with, as bits.
LEFT, RIGHT, ARM, SUPPORT = 1, 2, 4, 8
FINGERS, ROBOT = LEFT | RIGHT, LEFT | RIGHT | ARM

_OPPOSED = -0.5  # the cosine between the pushes of two fingers that squeeze something
_CORNERS = np.array(list(product((-1, 1), repeat=3)))


class Contacts:
    """A body stands for all that is welded to it, and the world for all that cannot move."""

    def __init__(self, model: Any, data: Any, fingers: tuple[int, int]) -> None:
        self._data = data
        self._bodies: list[int] = model.body_weldid[model.geom_bodyid].tolist()  # by geom
        roles = np.where(model.body_rootid == model.body_rootid[fingers[0]], ARM, SUPPORT)
        roles[model.body_weldid[list(fingers)]] = LEFT, RIGHT
        self._roles: list[int] = roles.tolist()  # by body
        self._geoms: bytes | None = None
        self._pairs: set[tuple[int, int]] = set()
        self.on: dict[int, int] = defaultdict(int)  # body → bits
        self.handled: list[int] = []  # the movable bodies that the robot touches

    def update(self) -> None:
        geoms = self._data.contact.geom
        if (listed := geoms.tobytes()) == self._geoms:  # as in most steps
            return
        bodies, roles, on = self._bodies, self._roles, self.on
        self._geoms, self._pairs = listed, {(bodies[one], bodies[other]) for one, other in geoms.tolist()}
        on.clear()
        for one, other in self._pairs:
            on[one] |= roles[other]
            on[other] |= roles[one]
        self.handled = [body for body, bits in on.items() if bits & ROBOT and body and roles[body] == SUPPORT]

    def between(self, one: int, other: int) -> bool:
        return (one, other) in self._pairs or (other, one) in self._pairs

    def pinch(self, body: int) -> bool:
        """Whether the fingers press on it from opposite sides, and do not merely both push it."""
        if self.on[body] & FINGERS != FINGERS:
            return False
        contact, pushes = self._data.contact, defaultdict(list)
        for geoms, (x, y, z) in zip(contact.geom.tolist(), contact.frame[:, :3].tolist(), strict=True):
            one, other = self._bodies[geoms[0]], self._bodies[geoms[1]]  # the normal points from one to the other
            if other == body:
                pushes[self._roles[one]].append((x, y, z))
            elif one == body:
                pushes[self._roles[other]].append((-x, -y, -z))
        return any(a * x + b * y + c * z < _OPPOSED for (a, b, c), (x, y, z) in product(pushes[LEFT], pushes[RIGHT]))


class Outline:
    """The box around a body's solid geoms, which turns with the body."""

    def __init__(self, model: Any, data: Any, body: int) -> None:
        self._origin, self._axes = data.xpos[body], data.xmat[body]  # views, which follow the simulation
        solid = (model.geom_contype | model.geom_conaffinity) != 0
        geoms = np.flatnonzero(solid & (model.body_weldid[model.geom_bodyid] == body))
        boxes, turns = model.geom_aabb[geoms], data.geom_xmat[geoms].reshape(-1, 3, 3)
        corners = (boxes[:, None, :3] + boxes[:, None, 3:] * _CORNERS) @ turns.transpose(0, 2, 1)
        local = (corners + data.geom_xpos[geoms, None] - self._origin).reshape(-1, 3) @ self._axes.reshape(3, 3)
        low, high = local.min(axis=0), local.max(axis=0)
        self._centre, self._half = ((low + high) / 2).tolist(), ((high - low) / 2).tolist()

    def centre(self) -> list[float]:
        return (self._origin + self._axes.reshape(3, 3) @ self._centre).tolist()

    def distance(self, point: Sequence[float]) -> float:
        """Plain arithmetic, which is several times as fast as numpy's on three numbers."""
        origin, axes, centre, half = self._origin.tolist(), self._axes.tolist(), self._centre, self._half
        x, y, z = point[0] - origin[0], point[1] - origin[1], point[2] - origin[2]
        return math.hypot(
            max(abs(x * axes[0] + y * axes[3] + z * axes[6] - centre[0]) - half[0], 0),
            max(abs(x * axes[1] + y * axes[4] + z * axes[7] - centre[1]) - half[1], 0),
            max(abs(x * axes[2] + y * axes[5] + z * axes[8] - centre[2]) - half[2], 0),
        )
