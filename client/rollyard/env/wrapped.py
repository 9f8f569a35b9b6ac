"""An environment with Gymnasium's interface, behind the Simulator contract."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from rollyard.env import protocol, resets
from rollyard.env.base import Scene, Simulator, Transition
from rollyard.env.reporting import Report
from rollyard.env.spaces import Actions, Part, as_picture
from rollyard.errors import RollyardError

OLD_GYM_ADVICE = "The package shimmy converts an environment of the older gym."
RENDER = "render"  # the name of the camera that shows `env.render()`


@dataclass(frozen=True)
class Moment:
    """Where an episode stands, after its reset or a step."""

    env: Any
    obs: Any
    info: Mapping[str, Any]
    reward: float = 0.0
    terminated: bool = False
    truncated: bool = False
    steps: int = 0
    total_reward: float = 0.0


@dataclass(frozen=True)
class Camera:
    part: Part | None = None  # None is `env.render()`
    scale: float = 1  # from its values to levels of 0 to 255

    def picture(self, moment: Moment) -> np.ndarray:
        return as_picture(self.part.of(moment.obs) if self.part else moment.env.render(), self.scale)


@dataclass(frozen=True)
class Setup:
    """How one task's environment is seen and judged."""

    task: str
    cameras: Mapping[str, Camera]
    state: Mapping[str, Sequence[Part]]  # each key names the numbers of its parts
    private: Sequence[Part] = ()  # numbers that tell states apart, but that no policy sees
    hashed_cameras: Sequence[str] = ()  # those that tell initial states apart
    instruction: Callable[[Moment], str | None] = lambda moment: None  # None keeps the last one
    success: Callable[[Moment], Any] = lambda moment: False
    score: Callable[[Moment], float] | None = None
    report: Report = field(default_factory=Report)
    new_expert: Callable[[], Callable[[Moment], Any]] | None = None  # called for each episode
    step_limit: int | None = None
    control_dt: float | None = None  # None asks the environment
    conditions: Mapping[str, Any] = field(default_factory=dict)


def unwrapped(env: Any) -> Any:
    return getattr(env, "unwrapped", env)


class WrappedEnv(Simulator):
    def __init__(self, env: Any, setup: Setup) -> None:
        self.env, self.setup, self.actions = env, setup, Actions(env.action_space)
        self._instruction: str | None = None
        self._expert: Callable[[Moment], Any] | None = None  # this episode's
        self._advice: np.ndarray | None = None  # its action for this step

    def tasks(self, spec: dict[str, Any]) -> list[dict[str, Any]]:
        return [{protocol.NAME: self.setup.task}]

    def reset(self, token: dict[str, Any]) -> Scene:
        setup = self.setup
        _, seed = resets.task_and_seed(token | {protocol.TASK: setup.task}, [setup.task], "The environment")
        self._instruction = self._expert = None
        self._holding: list[str] = []
        self._arrive(Moment(self.env, *self.env.reset(seed=seed)))
        pictures = {name: camera.picture(self.moment) for name, camera in setup.cameras.items()}
        start = [self._state(), self._numbers(setup.private), *(pictures[name] for name in setup.hashed_cameras)]
        if self._instruction is not None:
            start.append(np.array(self._instruction))
        sizes = {name: len(self._numbers(parts)) for name, parts in setup.state.items()}
        return Scene(
            prompt=self._instruction or setup.task,
            specs={
                "cameras": resets.camera_specs({name: picture.shape for name, picture in pictures.items()}),
                "state": {"names": [each for name, size in sizes.items() for each in resets.numbered(name, size)]},
                "action": self.actions.spec,
                "control_dt": setup.control_dt or self._own_control_dt(),
            },
            horizon=setup.step_limit,
            start_hash=resets.hash_of(*start),
            conditions=dict(setup.conditions),
            stages=setup.report.stages,
        )

    def step(self, action: np.ndarray) -> Transition:
        if len(results := self.env.step(self.actions.native(action))) != 5:
            expected = "(observation, reward, terminated, truncated, info)"
            raise RollyardError(f"The environment's step must return {expected}, as in Gymnasium. {OLD_GYM_ADVICE}")
        seen, reward, terminated, truncated, info = results
        reward, before = reward.item() if hasattr(reward, "item") else reward, self.moment
        steps, total = before.steps + 1, before.total_reward + float(reward)
        self._arrive(Moment(self.env, seen, info, float(reward), bool(terminated), bool(truncated), steps, total))
        score = self.setup.score(self.moment) if self.setup.score else None
        held, self._holding = self._holding, self.setup.report.holding(self.moment)
        began, ended = [name for name in self._holding if name not in held], bool(terminated or truncated)
        return Transition(bool(self.setup.success(self.moment)), float(reward), ended, score, began)

    def positions(self) -> dict[str, list[float]]:
        return self.setup.report.positions(self.moment)

    def observe(self, cameras: Sequence[str]) -> dict[str, np.ndarray]:
        state, pictures = self._state(), {name: self.setup.cameras[name].picture(self.moment) for name in cameras}
        whole = np.r_[state, self._numbers(self.setup.private), self.moment.total_reward]
        return {protocol.STATE: state.astype(np.float32), protocol.SIM_STATE: whole, **pictures}

    def prompt(self) -> str | None:
        return self._instruction

    def expert_action(self) -> np.ndarray:
        """The expert may count its calls, so it gets one for each step, and none once the episode is over."""
        if self.setup.new_expert is None:
            return super().expert_action()
        if self.moment.terminated or self.moment.truncated:
            return np.zeros(self.actions.size, np.float32)
        if self._advice is None:
            self._expert = self._expert or self.setup.new_expert()
            self._advice = self.actions.vector(self._expert(self.moment))
        return self._advice

    def close(self) -> None:
        if hasattr(self.env, "close"):
            self.env.close()

    def _arrive(self, moment: Moment) -> None:
        self.moment, self._advice = moment, None
        if (instruction := self.setup.instruction(moment)) is not None:
            self._instruction = instruction

    def _own_control_dt(self) -> float:
        return getattr(unwrapped(self.env), "dt", 1 / (getattr(self.env, "metadata", {}).get("render_fps") or 10))

    def _state(self) -> np.ndarray:
        return self._numbers([part for parts in self.setup.state.values() for part in parts])

    def _numbers(self, parts: Sequence[Part]) -> np.ndarray:
        return np.concatenate([np.zeros(0), *(part.vector(self.moment.obs) for part in parts)])


def text_of(parts: Sequence[Part]) -> Callable[[Moment], str | None]:
    return lambda moment: " ".join(str(part.of(moment.obs)) for part in parts) if parts else None
