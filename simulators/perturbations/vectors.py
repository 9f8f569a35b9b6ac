"""Factors that change the state that a policy gets, and the actions that it gives."""

from collections.abc import Sequence

import numpy as np

from rollyard.policy.openpi import choice_count
from rollyard.specs import VectorSpec
from simulators.perturbations import factor
from simulators.perturbations.effect import Effect
from simulators.perturbations.factor import SHARE, Amount, Choice, Input, Level, Testbed

_NONE = "none"
_ON_ARM_COMMANDS = 0.01  # m or rad. The usual level would throw the hand 30 cm at every step


class _StateNoise(Effect):
    def state(self, state: np.ndarray, step: int) -> np.ndarray:
        return (state + self.level * self.random(step).standard_normal(state.shape)).astype(np.float32)


class _NoState(Effect):
    def state(self, state: np.ndarray, step: int) -> np.ndarray:
        return np.zeros_like(state) if self.level == _NONE else state


class _ActionNoise(Effect):
    def action(self, action: np.ndarray, spec: VectorSpec, step: int) -> np.ndarray:
        random = self.random(step)
        if choice_count(spec.names):  # noise on a choice's scores would seldom change the highest
            return np.eye(spec.size)[random.integers(spec.size)] if random.random() < self.level else action
        half_range = np.subtract(spec.high, spec.low) / 2 if spec.low and spec.high else 1
        return action + self.level * half_range * random.standard_normal(spec.size)


class _ActionAmount(Amount):
    def grid(self, testbed: Testbed) -> Sequence[Level]:
        return [_ON_ARM_COMMANDS] if testbed.arm_commands else self.levels


class _State(Choice):
    def removes(self, level: Level) -> Input | None:
        return Input(factor.STATE) if level == _NONE else None

    def may_still(self, level: Level, camera: str) -> bool:
        return False


STATE_NOISE = Amount(
    title="State noise",
    description="The standard deviation of Gaussian noise on each number of the state, in that number's own unit.",
    unit="state units",
    bounds=(0, 100),
    levels=(0.02,),
    words=lambda size: f"With noise of {size:g} on the state",
    effect=_StateNoise,
)
STATE = _State(
    title="State",
    description="The policy gets zeros in place of the state.",
    neutral="original",
    phrases={"original": "With the state as it is", _NONE: "Without the state"},
    effect=_NoState,
)
ACTION_NOISE = _ActionAmount(
    title="Action noise",
    description="The standard deviation of Gaussian noise on each action: a share of half its range, or in its own "
    "unit if it has no bounds.",
    unit=SHARE,
    bounds=(0, 2),
    levels=(0.3,),
    changes_physics=True,
    words=lambda size: f"With noise of {size:g} on the actions",
    effect=_ActionNoise,
)
