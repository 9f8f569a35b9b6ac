"""Waypoints: in first person, walk up to named objects in order, and look at each. The others are distractors."""

import math
from collections.abc import Sequence
from itertools import combinations
from typing import Any

import numpy as np

from rollyard.env import events, protocol
from rollyard.env.base import Scene, Transition
from rollyard.env.resets import hash_of
from simulators.arena.base import ArenaTask, Workspace, mujoco
from simulators.arena.tasks import INSTRUCTIONS, WAYPOINTS
from simulators.arm import integration_state
from simulators.stages.parts import in_parts
from simulators.stages.triggers import Stillness, Trigger, steps_in

OBJECTS = ("red ball", "blue box", "green barrel", "yellow egg", "purple pill")
TARGETS = 3
STEP_LIMIT, CONTROL_DT = 120, 0.1
SPEED = 3.0  # m/s
MAX_TURN, MAX_TILT, MAX_PITCH = 64.0, 16.0, 60.0  # degrees: yaw and pitch in a step, and pitch in all
REACH, GAZE = 1.6, 25.0  # a target is reached within this many metres, and degrees from the centre of view

_SPREAD, _SPACING, _CLEARANCE = 3.0, 2.4, 1.1  # m: from the room's centre, between objects, and from the agent
_HEIGHTS = (0.7, 1.9)  # m, of an object's centre; the eye is at 1.2
_HALF_VIEW = 45.0  # degrees
_FLANK = 0.3  # m from an object's centre, and well within its outline
_TURN_GAIN, _TILT_GAIN = 0.23, 0.15  # the expert's, per step
_STAGES = in_parts((events.SEEN, events.APPROACHED, events.FINISHED), TARGETS)
_LINGERING = 1.0  # s in front of another object, which is more than passing it
_SOLID = np.array([1, 0, 0, 0, 0, 0], np.uint8)  # the geom groups that hide a target


class Waypoints(ArenaTask):
    name, version = WAYPOINTS, "1"

    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__(config | {"cameras": ["front"]})

    def reset(self, token: dict[str, Any]) -> Scene:
        random, data = np.random.default_rng(token[protocol.SEED]), self._data
        self._clear()
        places, start = _layout(random)
        for name, place in zip(OBJECTS, places, strict=True):
            data.mocap_pos[self._model.body(name).mocapid] = [*place, random.uniform(*_HEIGHTS)]
        data.qpos[:] = start
        self._yaw, self._pitch = random.uniform(-180, 180), random.uniform(-15, 15)
        order = random.permutation(len(OBJECTS))[:TARGETS]
        self._targets, self._visited = [OBJECTS[place] for place in order], 0
        self._place_head()
        while len(self._targets) > 1 and self._target_is_reached():  # reached without acting, so it earns nothing
            self._targets.pop(0)
        specs = {
            "cameras": self._camera_specs(),
            "state": {"names": ["pitch"]},
            "action": {
                "names": ["forward", "right", "yaw", "pitch"],
                "low": [-1.0, -1.0, -MAX_TURN, -MAX_TILT],
                "high": [1.0, 1.0, MAX_TURN, MAX_TILT],
            },
            "control_dt": CONTROL_DT,
        }
        start_hash = hash_of(integration_state(self._model, data), order)
        self._visible, self._passed = self._target_is_visible(), 0  # how many of this target's stages
        self._stillness, self._lingering = Stillness(CONTROL_DT), Trigger(steps_in(_LINGERING, CONTROL_DT))
        self._places = {name: self._data.body(name).xpos.tolist() for name in OBJECTS}
        return Scene(INSTRUCTIONS[WAYPOINTS], specs, STEP_LIMIT, start_hash, self._conditions(), stages=_STAGES)

    def step(self, action: np.ndarray) -> Transition:
        """Turns first and then walks. Yaw is positive to the right, and pitch upwards."""
        limits = np.array([1, 1, MAX_TURN, MAX_TILT])
        forward, right, turn, tilt = np.clip(action, -limits, limits)
        self._yaw, self._pitch = self._yaw - turn, np.clip(self._pitch + tilt, -MAX_PITCH, MAX_PITCH)
        heading = np.exp(1j * np.radians(self._yaw))
        velocity = SPEED * (forward - 1j * right) / max(1, np.hypot(forward, right)) * heading
        self._data.ctrl = [velocity.real, velocity.imag]
        mujoco.mj_step(self._model, self._data, round(CONTROL_DT / self._model.opt.timestep))
        self._place_head()
        reached = self._visited < len(self._targets) and self._target_is_reached()
        self._visited += reached
        self._visible = self._target_is_visible()
        share = self._visited / len(self._targets)
        return Transition(share == 1, reward=reached / len(self._targets), score=share, events=self._events(reached))

    def positions(self) -> dict[str, list[float]]:
        return {events.HAND: self._data.body("head").xpos.tolist(), events.OBJECT: self._places[self.prompt()]}

    def observe(self, cameras: Sequence[str]) -> dict[str, np.ndarray]:
        return {
            protocol.STATE: np.array([self._pitch], np.float32),
            protocol.SIM_STATE: np.append(integration_state(self._model, self._data), self._visited),
            **{name: self._render(name) for name in cameras},
        }

    def prompt(self) -> str:
        return self._targets[min(self._visited, len(self._targets) - 1)]

    def truth(self) -> dict[str, float]:
        """Where the target is. Its bearing and elevation are in degrees from the centre of view."""
        x, y, z = self._to_target()
        distance = float(np.hypot(x, y))
        return {
            "visible": float(self._visible),
            "distance": distance,
            "bearing": float((self._yaw - np.degrees(np.arctan2(y, x)) + 180) % 360 - 180),
            "elevation": float(np.degrees(np.arctan2(z, distance)) - self._pitch),
        }

    def expert_action(self) -> np.ndarray:
        """Circles backwards until it sees the target, and then walks up to it. It knows no more than is in view.

        It steers gently enough for its action to be held for several steps.
        """
        truth = self.truth()
        if not truth["visible"]:
            return np.array([-1, -1, 12, -_TILT_GAIN * self._pitch], np.float32)
        walking = truth["distance"] > REACH - 0.2
        return np.array([walking, 0, _TURN_GAIN * truth["bearing"], _TILT_GAIN * truth["elevation"]], np.float32)

    def _workspace(self) -> Workspace:
        floor = [self._model.geom("floor").id]
        return Workspace(self._model, self._data, floor, centre=(0, 0, 0), half_size=(4, 4), distractor_size=0.25)

    def _events(self, reached: bool) -> list[str]:
        """A target that was reached without acting counts as the first part."""
        head, target = self._data.body("head").xpos.tolist(), self.prompt()
        near = [name for name, place in self._places.items() if math.dist(head[:2], place[:2]) <= REACH]
        passed = 3 if reached else max(self._passed, self._visible * (1 + (target in near)))
        before = 3 * (TARGETS - len(self._targets) + self._visited - reached)
        began = _STAGES[before + self._passed : before + passed]
        self._passed = 0 if reached else passed
        if self._lingering.fires(any(self._is_reached(name) for name in near if name != target)):
            began.append(events.WRONG_OBJECT)
        return [*began, events.STALLED] if self._stillness.fires(head) else began

    def _place_head(self) -> None:
        yaw, pitch = np.radians([self._yaw, self._pitch]) / 2
        head = self._model.body("head").mocapid[0]
        self._data.mocap_pos[head] = self._model.body("agent").pos + np.append(self._data.qpos, 0)
        turned, tilted = np.array([np.cos(yaw), 0, 0, np.sin(yaw)]), np.array([np.cos(pitch), 0, -np.sin(pitch), 0])
        mujoco.mju_mulQuat(self._data.mocap_quat[head], turned, tilted)
        mujoco.mj_forward(self._model, self._data)

    def _to_target(self) -> np.ndarray:
        return self._data.body(self.prompt()).xpos - self._data.body("head").xpos

    def _in_view(self, offset: np.ndarray) -> np.ndarray:
        """The offset in the head's frame: ahead, to the left, and up."""
        return offset @ self._data.body("head").xmat.reshape(3, 3)

    def _target_is_reached(self) -> bool:
        return self._is_reached(self.prompt())

    def _is_reached(self, name: str) -> bool:
        offset = self._data.body(name).xpos - self._data.body("head").xpos
        ahead, *aside = self._in_view(offset)
        off_centre = np.degrees(np.arctan2(np.hypot(*aside), ahead))
        return bool(np.hypot(*offset[:2]) <= REACH and off_centre <= GAZE)

    def _target_is_visible(self) -> bool:
        """Whether the target's centre or either of its sides is in sight."""
        offset = self._to_target()
        flank = _FLANK * np.array([-offset[1], offset[0], 0]) / np.hypot(*offset[:2])
        return any(self._sees(offset + side * flank) for side in (0, -1, 1))

    def _sees(self, offset: np.ndarray) -> bool:
        ahead, *aside = self._in_view(offset)
        if np.abs(aside).max() > ahead * np.tan(np.radians(_HALF_VIEW)):
            return False
        hit = np.zeros(1, np.int32)
        mujoco.mj_ray(self._model, self._data, self._data.body("head").xpos, offset, _SOLID, 1, -1, hit)
        return bool(self._model.geom_bodyid[hit[0]] == self._model.body(self.prompt()).id)


def _layout(random: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Places on the floor for the objects, and for the agent."""
    while True:
        places, start = random.uniform(-_SPREAD, _SPREAD, (len(OBJECTS), 2)), random.uniform(-_SPREAD, _SPREAD, 2)
        apart = all(np.linalg.norm(a - b) >= _SPACING for a, b in combinations(places, 2))
        if apart and np.linalg.norm(places - start, axis=1).min() >= _CLEARANCE:
            return places, start
