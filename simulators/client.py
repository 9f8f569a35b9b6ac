"""The rollout loop's side of the env protocol."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from websockets.exceptions import WebSocketException

from rollyard import codec
from rollyard.env import protocol
from rollyard.specs import Specs
from simulators.connecting import open_env

REPLY_SECONDS = 300.0
FAILED = "The simulator failed:"  # begins the error of a request that it could not carry out


class SimulatorError(RuntimeError):
    """The simulator answered with an error. The connection is still good."""


class SimulatorLost(ConnectionError):
    """The simulator died, hung or could not be reached. The connection is closed."""


@dataclass(frozen=True)
class Frame:
    """An observation, with the verdict on the step that led to it."""

    state: np.ndarray
    sim_state: np.ndarray | None
    images: dict[str, np.ndarray]
    expert_action: np.ndarray | None
    reward: float
    goal_met: bool
    done: bool
    success: bool
    score: float
    prompt: str | None  # where it changes within an episode
    truth: dict[str, float]
    positions: dict[str, list[float]] = field(default_factory=dict)
    events: Sequence[str] = ()


@dataclass(frozen=True)
class Start:
    prompt: str
    specs: Specs
    start_hash: str
    conditions: dict[str, Any]
    frame: Frame
    stages: Sequence[str] = ()


class EnvClient:
    def __init__(self, url: str, *, timeout: float = REPLY_SECONDS, api_key: str | None = None, name: str = "") -> None:
        """`timeout` is the seconds that any one reply may take. Messages call it `name`, or else by its address."""
        self._name, self._timeout = name or f"simulator at {url}", timeout
        try:
            self._socket = open_env(url, api_key)
        except (OSError, WebSocketException) as error:
            raise SimulatorLost(f"Cannot reach the {self._name}: {error}") from error

    def tasks(self) -> list[dict[str, Any]]:
        return self._ask({protocol.CMD: protocol.TASKS, protocol.SPEC: {}})[protocol.TASKS]

    def reset(self, token: dict[str, Any]) -> Start:
        """Starts an episode. Nothing is rendered: follow with `observe`."""
        reply = self._ask({protocol.CMD: protocol.RESET, protocol.TOKEN: token, protocol.RENDER: []})
        meta = reply[protocol.META]
        specs, frame = Specs.model_validate(meta[protocol.SPECS]), _frame(reply, [])
        start_hash, conditions = meta[protocol.START_HASH], meta[protocol.CONDITIONS]
        return Start(meta[protocol.PROMPT], specs, start_hash, conditions, frame, meta.get(protocol.STAGES, ()))

    def observe(self, cameras: Sequence[str], *, expert: bool = False) -> Frame:
        request = {protocol.CMD: protocol.OBSERVE, protocol.RENDER: list(cameras), protocol.EXPERT: expert}
        return _frame(self._ask(request), cameras)

    def step(self, actions: np.ndarray, cameras: Sequence[str] = (), *, expert: bool = False) -> list[Frame]:
        """Executes `actions` (n, size) until the episode ends. Only the last frame has images."""
        request = {
            protocol.CMD: protocol.STEP,
            protocol.ACTIONS: actions,
            protocol.RENDER: list(cameras),
            protocol.EXPERT: expert,
        }
        *earlier, last = self._ask(request)[protocol.FRAMES]
        return [*(_frame(frame, []) for frame in earlier), _frame(last, cameras)]

    def disturbed(self, actions: np.ndarray) -> np.ndarray | None:
        """What to execute in place of the policy's next `actions`, if the episode is perturbed in that way."""
        return None

    def close(self) -> None:
        self._socket.close()

    def _ask(self, request: dict[str, Any]) -> dict[str, Any]:
        try:
            self._socket.send(codec.encode(request))
            reply = codec.decode(self._socket.recv(self._timeout))
        except TimeoutError as error:
            self._socket.close_socket()  # or its late reply would answer the next request
            raise SimulatorLost(f"The {self._name} gave no answer in {self._timeout:g} s") from error
        except (OSError, WebSocketException) as error:
            raise SimulatorLost(f"Lost the {self._name}: {error}") from error
        if protocol.ERROR in reply:
            raise SimulatorError(f"{FAILED} {reply[protocol.ERROR]}")
        return reply


def _frame(reply: dict[str, Any], cameras: Sequence[str]) -> Frame:
    observation = reply[protocol.OBS]
    return Frame(
        state=observation[protocol.STATE],
        sim_state=observation.get(protocol.SIM_STATE),
        images={name: observation[name] for name in cameras},
        expert_action=reply.get(protocol.EXPERT_ACTION),
        reward=reply.get(protocol.REWARD, 0.0),
        goal_met=reply.get(protocol.GOAL_MET, False),
        done=reply.get(protocol.DONE, False),
        success=reply.get(protocol.SUCCESS, False),
        score=reply.get(protocol.SCORE, 0.0),
        prompt=reply.get(protocol.PROMPT),
        truth=reply.get(protocol.TRUTH, {}),
        positions=reply.get(protocol.POSITIONS, {}),
        events=reply.get(protocol.EVENTS, ()),
    )
