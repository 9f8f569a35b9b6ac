"""The conveyor: a gripper must lift a block off a belt whose speed and direction change without warning."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from rollyard.env import protocol
from rollyard.env.base import Scene, Transition
from rollyard.env.resets import hash_of
from simulators.arena.base import ArenaTask, Hand, Workspace, mujoco
from simulators.arena.tasks import CONVEYOR, INSTRUCTIONS
from simulators.arm import integration_state
from simulators.stages.parts import CARRY, Part
from simulators.stages.watcher import HandlingWatcher

STEP_LIMIT, CONTROL_DT = 80, 0.05
HAND_SPEEDS = np.array([0.6, 0.4, 0.2])  # m/s, at an action of 1
BELT_SPEEDS = (0.08, 0.2)  # m/s, in either direction
BELT_HOLDS = (5, 13)  # steps at one speed
LIFTED = 0.1  # m: the height of the block's centre, which rests at 0.02

_FINGER_TRAVEL = 0.05
_BELT_REACH = 0.15  # m: beyond this the belt turns back, so that the block stays within the hand's reach
_STATE_NAMES = ["hand_x", "hand_y", "hand_z", "gripper_opening"]


class Conveyor(ArenaTask):
    name, version = CONVEYOR, "1"

    def reset(self, token: dict[str, Any]) -> Scene:
        seed = token[protocol.SEED]
        self._random, data = np.random.default_rng(seed), self._data
        self._clear()
        data.joint("block").qpos[:2] = self._random.uniform([-0.15, -0.06], [0.15, 0.06])
        for name, place in zip("xyz", self._random.uniform([-0.1, -0.05, 0.16], [0.1, 0.05, 0.22]), strict=True):
            data.joint(name).qpos = place
        mujoco.mj_forward(self._model, data)
        self._belt_speed, self._belt_holds, self._belt_travel = 0.0, 0, 0.0
        specs = {
            "cameras": self._camera_specs(),
            "state": {"names": _STATE_NAMES},
            "action": {"names": ["vx", "vy", "vz", "grip"], "low": [-1.0] * 4, "high": [1.0] * 4},
            "control_dt": CONTROL_DT,
        }
        # The seed also decides the belt's future, which the physics state does not show.
        start_hash = hash_of(integration_state(self._model, data), np.array(str(seed)))
        self._watcher = self._new_watcher()
        return Scene(
            INSTRUCTIONS[CONVEYOR], specs, STEP_LIMIT, start_hash, self._conditions(), stages=self._watcher.stages
        )

    def step(self, action: np.ndarray) -> Transition:
        action, data = np.clip(action, -1, 1), self._data
        data.ctrl = [*(action[:3] * HAND_SPEEDS), (action[3] + 1) / 2 * _FINGER_TRAVEL, self._next_belt_speed()]
        mujoco.mj_step(self._model, data, round(CONTROL_DT / self._model.opt.timestep))
        mujoco.mj_forward(self._model, data)
        offset, height = self._block_from_hand(), data.body("block").xpos[2]
        goal_met = bool(height > LIFTED and np.linalg.norm(offset) < 0.05)
        reward, fallen = float(goal_met - np.linalg.norm(offset)), bool(height < -0.05)
        return Transition(goal_met, reward, terminated=fallen, events=self._watcher.step())

    def positions(self) -> dict[str, list[float]]:
        return self._watcher.positions()

    def observe(self, cameras: Sequence[str]) -> dict[str, np.ndarray]:
        state = np.array([*self._data.body("hand").xpos, self._opening()], np.float32)
        frames = {name: self._render(name) for name in cameras}
        return {protocol.STATE: state, protocol.SIM_STATE: integration_state(self._model, self._data), **frames}

    def expert_action(self) -> np.ndarray:
        """Follows the block from above, comes down while it is between the fingers, closes and lifts.

        It uses positions only, so all that it knows can be seen in the current frames.
        """
        offset, opening = self._block_from_hand(), self._opening()
        miss, low = float(np.linalg.norm(offset[:2])), offset[2] > -0.035
        around = low and miss < 0.03
        if around and opening < 0.46:
            return np.array([0, 0, 1, 1] if opening > 0.3 else [0, 0, 0.5, -1], np.float32)
        height = 0.015 if miss < 0.03 else 0.09  # of the hand above the block's centre
        speeds = np.array([14 * offset[0], 10 * offset[1], 12 * (offset[2] + height)])
        return np.array([*np.clip(speeds / HAND_SPEEDS, -1, 1), 1 if around else -1], np.float32)

    def _workspace(self) -> Workspace:
        model = self._model
        return Workspace(
            model,
            self._data,
            table=model.body("belt").geomadr.tolist(),
            centre=(0, 0, 0),
            half_size=(0.4, 0.1),
            camera=model.camera("front").id,
            objects=[model.body("block").id],
            hand=Hand(model.body("hand").id),
            distractor_size=0.02,
        )

    def _new_watcher(self) -> HandlingWatcher:
        hand, block, left, right = (self._data.body(name) for name in ("hand", "block", "left", "right"))
        part = Part(CARRY, block.id, block.xpos.tolist, lambda: [*block.xpos[:2].tolist(), LIFTED])
        return HandlingWatcher(self._model, self._data, hand.xpos.tolist, (left.id, right.id), [part], CONTROL_DT)

    def _next_belt_speed(self) -> float:
        """Depends on the seed and the step alone, so that every policy gets the same belt."""
        if not self._belt_holds:
            direction = self._random.choice([-1, 1])
            if abs(self._belt_travel) > _BELT_REACH:
                direction = -np.sign(self._belt_travel)
            self._belt_speed = direction * self._random.uniform(*BELT_SPEEDS)
            self._belt_holds = int(self._random.integers(*BELT_HOLDS))
        self._belt_holds -= 1
        self._belt_travel += self._belt_speed * CONTROL_DT
        return self._belt_speed

    def _block_from_hand(self) -> np.ndarray:
        return self._data.body("block").xpos - self._data.body("hand").xpos

    def _opening(self) -> float:
        """1 is open. On the block it is 0.4."""
        return float(1 - self._data.joint("left").qpos[0] / _FINGER_TRAVEL)
