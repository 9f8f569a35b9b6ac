"""The Policy and Session contracts. A Policy holds what is shared; a Session holds one episode."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from episodes.keys import EpisodeKey
from episodes.specs import Specs


class PolicyError(RuntimeError):
    """This episode cannot go on, and counts as an error. The next one may work."""


class PolicyUnusable(RuntimeError):
    """No episode can work: the policy is unreachable or does not fit the simulator."""


@dataclass(frozen=True)
class Needs:
    """What the next observation must hold beyond state and prompt."""

    cameras: tuple[str, ...] = ()
    expert_action: bool = False  # privileged


@dataclass(frozen=True)
class Observation:
    step: int
    prompt: str
    state: np.ndarray
    images: Mapping[str, np.ndarray]  # exactly the cameras that were asked for
    sim_state: np.ndarray | None = None  # None unless the policy is privileged
    expert_action: np.ndarray | None = None


@dataclass(frozen=True)
class Decision:
    actions: np.ndarray  # (n, size), n ≥ 1: all are executed before the Session is asked again
    needs: Needs = Needs()
    origins: Sequence[tuple[int, int]] | None = None  # per action: (chunk, offset in that chunk)
    labels: np.ndarray | None = None  # (n, size): the clean actions, where `actions` are perturbed
    extras: Mapping[str, np.ndarray] = field(default_factory=dict)  # recorded at this step
    inference_seconds: float | None = None


class Session(ABC):
    """Never outlives its episode, so nothing is left over for the next one."""

    first_needs: Needs = Needs()

    @abstractmethod
    def act(self, observation: Observation) -> Decision: ...


class Policy(ABC):
    privileged = False  # whether it gets the simulator's state and the expert's action
    repeatable = True  # whether an episode is a pure function of its key

    @abstractmethod
    def session(self, key: EpisodeKey, specs: Specs) -> Session: ...

    def close(self) -> None:  # noqa: B027 (optional)
        """Frees connections and the like."""


@dataclass(frozen=True)
class Chunk:
    """Actions for the coming steps, planned from one observation."""

    actions: np.ndarray  # (horizon, size)
    extras: Mapping[str, np.ndarray] = field(default_factory=dict)


class Model(ABC):
    """Plans chunks from raw observations: what a policy server serves."""

    specs: Specs  # of the training data; its cameras are the ones the model needs
    horizon: int
    execute: int  # how many actions of a chunk to execute unless the user says otherwise

    @abstractmethod
    def plan(self, observation: Observation, noise_key: int, *, latents: bool = False) -> Chunk:
        """A pure function of its arguments. `latents` adds extras and changes no action."""
