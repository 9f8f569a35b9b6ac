"""The Policy and Session contracts. A Policy holds what is shared; a Session holds one episode."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any, TypedDict

import numpy as np

from rollyard.keys import EpisodeKey
from rollyard.policy.observation import Guide, Observation
from rollyard.policy.openpi import ACTIONS, LOG_PROB, PREFIX_Z
from rollyard.specs import Specs

MAX_ACTION_HORIZON = 1000
STARTS_PER_EPISODE = 3  # when the connection to its server keeps being lost


class PolicyError(RuntimeError):
    """This episode cannot go on, and counts as an error. The next one may work."""


class ConnectionLost(PolicyError):
    """The server went away in mid-episode, and with it whatever it remembered. The episode may start again."""


class PolicyUnusable(RuntimeError):
    """No episode can work: the policy is unreachable or does not fit the simulator."""


@dataclass(frozen=True)
class Needs:
    """What the next observation must hold beyond state and prompt."""

    cameras: tuple[str, ...] = ()
    expert_action: bool = False  # privileged
    on_new_prompt: tuple[str, ...] = ()  # cameras to render as well if the prompt has changed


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

    def end_episode(self) -> None:  # noqa: B027 (optional)
        """After a session's last action. Raises PolicyError if its actions turn out not to be trustworthy."""

    def close(self) -> None:  # noqa: B027 (optional)
        """Frees connections and the like."""


class PolicyWrapper(Policy):
    """A policy whose sessions change the actions of another policy's."""

    def __init__(self, inner: Policy) -> None:
        self._inner, self.privileged, self.repeatable = inner, inner.privileged, inner.repeatable

    def end_episode(self) -> None:
        self._inner.end_episode()

    def close(self) -> None:
        self._inner.close()


@dataclass(frozen=True)
class Chunk:
    """Actions for the coming steps, inferred from one observation."""

    actions: np.ndarray  # (horizon, size)
    extras: Mapping[str, np.ndarray] = field(default_factory=dict)


class ChunkPolicy(ABC):
    """Infers chunks from raw observations: what a policy server serves."""

    specs: Specs  # of the training data; its cameras are the ones the model needs
    horizon: int
    execute: int  # how many actions of a chunk to execute unless the user says otherwise
    takes_guide = False
    repeatable = True  # whether a chunk is a pure function of its arguments
    batch = 1  # the most requests that it computes together
    may_keep_state = False  # from one observation to the next, so that two episodes must not be interleaved

    @abstractmethod
    def infer_chunk(self, observation: Observation, noise_key: int, *, latents: bool = False) -> Chunk:
        """`latents` adds extras and changes no action."""

    def infer_episode(
        self, observations: Callable[[], Iterable[Observation]], noise_key: Callable[[int], int]
    ) -> dict[int, Chunk]:
        """Step → its chunk with latents, for a recorded episode. `observations` may be called again, to start over."""
        return {seen.step: self.infer_chunk(seen, noise_key(seen.step), latents=True) for seen in observations()}

    def for_one_client(self) -> AbstractContextManager["ChunkPolicy"]:
        return nullcontext(self)


class Observations(TypedDict):
    """A batch, as the simulator gave it."""

    images: dict[str, np.ndarray]  # camera → (batch, height, width, 3) uint8
    state: np.ndarray  # (batch, size) float32
    prompt: list[str]


@dataclass(frozen=True)
class Chunks:
    actions: np.ndarray  # (batch, horizon, size), in the simulator's units
    latents: np.ndarray | None = None  # (batch, width)
    log_probs: np.ndarray | None = None  # (batch,): of each whole chunk


class Model(ChunkPolicy):
    """What a back end's loader returns."""

    @abstractmethod
    def infer(self, observations: Observations, noise_keys: Sequence[int], *, latents: bool) -> Chunks:
        """Each row is a pure function of its observation and key. Without `latents`, they may be left out."""

    def infer_chunk(self, observation: Observation, noise_key: int, *, latents: bool = False) -> Chunk:
        return infer_batch(self, [observation], [noise_key], latents=latents)[0]

    def _infer_guided(self, observations: Observations, noise_keys: Sequence[int], guide: Guide) -> Chunks:
        raise PolicyError("This back end has no Real-Time Chunking")


def infer_batch(model: Model, seen: Sequence[Observation], noise_keys: Sequence[int], *, latents: bool) -> list[Chunk]:
    """Calls the model once. All frames must have one size, and an observation with a guide must come alone."""
    batch = Observations(
        images={camera: np.stack([each.images[camera] for each in seen]) for camera in seen[0].images},
        state=np.stack([each.state for each in seen]),
        prompt=[each.prompt for each in seen],
    )
    if seen[0].guide is None:
        chunks = model.infer(batch, list(noise_keys), latents=latents)
    else:
        chunks = model._infer_guided(batch, noise_keys, seen[0].guide)
    if (shape := np.shape(chunks.actions)) != (expected := (len(seen), model.horizon, model.specs.action.size)):
        raise PolicyError(f"The back end's actions have shape {shape}, not {expected}")
    extras = {PREFIX_Z: chunks.latents, LOG_PROB: chunks.log_probs} if latents else {}
    return [
        Chunk(
            checked_numbers(chunks.actions[row], ACTIONS),
            {name: checked_numbers(values[row], name) for name, values in extras.items() if values is not None},
        )
        for row in range(len(seen))
    ]


def blank_observation(specs: Specs) -> Observation:
    images = {camera.name: np.zeros((camera.height, camera.width, 3), np.uint8) for camera in specs.cameras}
    return Observation(0, "", np.zeros(specs.state.size, np.float32), images)


def checked_numbers(values: Any, name: str) -> np.ndarray:
    try:
        with np.errstate(over="ignore"):  # what is too large becomes infinite, and is refused below
            numbers = np.asarray(values).astype(np.float32, casting="same_kind")
    except (TypeError, ValueError) as error:
        raise PolicyError(f"The policy's '{name}' is not an array of numbers: {error}") from error
    if not np.isfinite(numbers).all():
        raise PolicyError(f"The policy's '{name}' holds NaN or infinity")
    return numbers


def checked_actions(values: Any, size: int) -> np.ndarray:
    actions = checked_numbers(values, ACTIONS)
    if actions.ndim != 2 or actions.shape[1] != size or not len(actions):
        raise PolicyError(f"The policy's actions have shape {actions.shape}; the simulator needs (steps, {size})")
    return actions
