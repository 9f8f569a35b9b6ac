"""The ceiling and the floor of a leaderboard, and the noise that widens demonstrations."""

from dataclasses import dataclass, replace

import numpy as np

from policies.base import Chunk, ChunkPolicy, Decision, Needs, Policy, PolicyError, PolicyWrapper, Session
from rollyard.keys import EpisodeKey
from rollyard.policy.observation import Observation
from rollyard.specs import Specs

_ZERO_STEPS_PER_DECISION = 64  # only saves round trips


class ExpertPolicy(Policy):
    """Executes the action of the simulator's scripted expert."""

    privileged = True

    def session(self, key: EpisodeKey, specs: Specs) -> Session:
        return _ExpertSession()


class _ExpertSession(Session):
    first_needs = Needs(expert_action=True)

    def act(self, observation: Observation) -> Decision:
        if observation.expert_action is None:
            raise PolicyError("The simulator sent no expert action")
        return Decision(observation.expert_action[None], self.first_needs)


class ZeroPolicy(Policy):
    """Sends zeros, whatever it sees."""

    def session(self, key: EpisodeKey, specs: Specs) -> Session:
        return _ZeroSession(specs.action.size)


@dataclass
class _ZeroSession(Session):
    size: int

    def act(self, observation: Observation) -> Decision:
        return Decision(np.zeros((_ZERO_STEPS_PER_DECISION, self.size), np.float32))


class ZeroChunkPolicy(ChunkPolicy):
    """`zero` for a policy server, to try a client against."""

    horizon, execute = 16, 8

    def __init__(self, specs: Specs) -> None:
        self.specs = specs.model_copy(update={"cameras": ()})

    def infer_chunk(self, observation: Observation, noise_key: int, *, latents: bool = False) -> Chunk:
        return Chunk(np.zeros((self.horizon, self.specs.action.size), np.float32))


class NoisyPolicy(PolicyWrapper):
    """Adds Gaussian noise and keeps the clean actions as labels, so that the data show how to recover."""

    def __init__(self, inner: Policy, std: float) -> None:
        """The noise's `std` is a fraction of half the action's range, or in action units where it has no bounds."""
        super().__init__(inner)
        self._std = std

    def session(self, key: EpisodeKey, specs: Specs) -> Session:
        bounds = specs.action
        half_range = np.subtract(bounds.high, bounds.low) / 2 if bounds.low and bounds.high else np.ones(bounds.size)
        return _NoisySession(self._inner.session(key, specs), key, self._std * half_range)


class _NoisySession(Session):
    def __init__(self, inner: Session, key: EpisodeKey, std: np.ndarray) -> None:
        self._inner, self._std = inner, std
        self._random = np.random.default_rng(key.noise_key(0, "action noise"))
        self.first_needs = inner.first_needs

    def act(self, observation: Observation) -> Decision:
        decision = self._inner.act(observation)
        noise = self._random.normal(0, self._std, decision.actions.shape)
        return replace(decision, actions=decision.actions + noise, labels=decision.actions)
