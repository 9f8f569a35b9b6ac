"""The one chunk scheduler, for rollouts and servers: receding horizon, temporal ensembling, or both."""

import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal, NamedTuple

import numpy as np
from pydantic import BeforeValidator

from policies.base import MAX_ACTION_HORIZON, Chunk, Decision, Needs, PolicyError, PolicyUnusable, Session
from rollyard.policy.observation import Guide, Observation
from rollyard.specs import VectorSpec

RECEDING, ENSEMBLE, COMBINED = "receding_horizon", "temporal_ensemble", "receding_temporal"
GUIDED = "real_time_chunking"
USUAL_COEFFICIENT, USUAL_GUIDANCE = 0.005, 5.0
_USUAL_COMBINED_CHUNKS = 3
_LONGEST_EPISODE = 100_000


def _fix_spelling(mode: Any) -> Any:
    """Scripts written for openpi-comet say `receeding`."""
    return mode.replace("receeding", "receding") if isinstance(mode, str) else mode


Mode = Annotated[
    Literal["receding_horizon", "temporal_ensemble", "receding_temporal", "real_time_chunking"],
    BeforeValidator(_fix_spelling),
]


@dataclass(frozen=True)
class Schedule:
    mode: str = RECEDING
    execute: int | None = None  # steps from one inference to the next; None is the policy's own
    delay: int = 0  # steps until a new chunk takes part
    ensemble: int | None = None  # the ensemble window, in chunks; None is all in ENSEMBLE, and 3 in COMBINED
    chunk_length: int | None = None  # an ensemble uses only this many actions of each chunk
    growth: float | None = None  # the ensemble coefficient: chunk i, oldest first, weighs exp(growth × i)
    guidance: float | None = None  # the largest guidance weight in GUIDED

    @property
    def ensembles(self) -> bool:
        return self.mode in (ENSEMBLE, COMBINED)

    def idle_setting(self) -> tuple[str, str] | None:
        """(field, why) for a setting that this mode would ignore."""
        if self.mode == ENSEMBLE and self.execute not in (None, 1):
            return "execute", f"{ENSEMBLE} infers at every step. Use {COMBINED} to infer less often."
        for name in ("ensemble", "chunk_length", "growth"):
            if not self.ensembles and getattr(self, name) is not None:
                return name, f"{self.mode} ensembles no chunks. Choose {ENSEMBLE} or {COMBINED}."
        if self.mode != GUIDED and self.guidance is not None:
            return "guidance", f"Only {GUIDED} takes this."
        return None

    def steps_per_chunk(self, horizon: int, usual: int | None) -> int:
        if horizon == 1:  # single actions, whatever a mapping says of its model's chunks
            usual = 1
        return 1 if self.mode == ENSEMBLE else self.execute or usual or self.usable_actions(horizon) - self.delay

    def usable_actions(self, horizon: int) -> int:
        return min(horizon, self.chunk_length or horizon)

    def ensemble_window(self, horizon: int) -> int:
        return self.ensemble or {ENSEMBLE: horizon, COMBINED: _USUAL_COMBINED_CHUNKS}.get(self.mode, 1)

    def problem(self, horizon: int, usual: int | None) -> str | None:
        """Why chunks of `horizon` actions cannot be executed this way, or None if they can."""
        execute, usable, delay = self.steps_per_chunk(horizon, usual), self.usable_actions(horizon), self.delay
        if delay <= execute <= usable - delay:
            return None
        if not delay:
            return f"Cannot execute {execute} actions of a chunk that has {usable}."
        return (
            f"With chunks of {usable} actions and a delay of {delay}, execute must be at least the delay "
            f"and at most {usable} − {delay}; it is {execute}."
        )

    def unusual(self, usual: int | None) -> dict[str, Any]:
        """The settings that differ from the policy's own defaults."""
        settings = {
            "mode": None if self.mode == RECEDING else self.mode,
            "execute": None if self.execute == usual or self.mode == ENSEMBLE else self.execute,
            "ensemble": None if (self.mode, self.ensemble) == (COMBINED, _USUAL_COMBINED_CHUNKS) else self.ensemble,
            "chunk_length": self.chunk_length,
            "growth": None if self.growth == USUAL_COEFFICIENT else self.growth,
            "guidance": None if self.guidance == USUAL_GUIDANCE else self.guidance,
        }
        return {name: value for name, value in settings.items() if value is not None}


class _LiveChunk(NamedTuple):
    number: int
    start: int  # the step of its first action
    actions: np.ndarray


class ChunkSession(Session):
    """For `delay` steps after each inference, only earlier chunks are executed. The first chunk is executed at once."""

    def __init__(
        self,
        infer: Callable[[Observation], Chunk],
        cameras: tuple[str, ...],
        action: VectorSpec,
        schedule: Schedule,
        usual_execute: int | None = None,
    ) -> None:
        self.first_needs = Needs(cameras)
        self._infer, self._schedule, self._usual_execute = infer, schedule, usual_execute
        # Half open is neither open nor closed, so grippers follow the newest chunk.
        self._grippers = np.array(["grip" in name.lower() for name in action.names])
        self._count = self._step = self._horizon = 0
        self._live: list[_LiveChunk] = []

    def act(self, observation: Observation) -> Decision:
        began = time.perf_counter()
        chunk = self._infer(self._guided(observation))
        seconds = time.perf_counter() - began
        horizon, schedule, now = len(chunk.actions), self._schedule, self._step
        if self._horizon not in (0, horizon):
            raise PolicyError(f"The policy's chunk has {horizon} actions, after chunks of {self._horizon}")
        if problem := schedule.problem(horizon, self._usual_execute):
            raise PolicyUnusable(problem)
        steps = schedule.steps_per_chunk(horizon, self._usual_execute)
        if horizon > MAX_ACTION_HORIZON:
            # Millions of actions would be kept, ensembled and recorded. The copy lets go of the reply.
            limit = observation.step_limit or _LONGEST_EPISODE
            chunk, steps = replace(chunk, actions=chunk.actions[:limit].copy()), min(steps, limit - now)
        self._live = [each for each in self._live if each.start + len(each.actions) > now]
        self._live.append(_LiveChunk(self._count, now, chunk.actions[: schedule.usable_actions(horizon)]))
        self._count, self._horizon = self._count + 1, horizon
        self._step += steps
        actions, origins = zip(*map(self._action_at, range(now, self._step)), strict=True)
        extras = {**chunk.extras, "chunk": chunk.actions}
        return Decision(np.stack(actions), self.first_needs, origins, extras=extras, inference_seconds=seconds)

    def _guided(self, observation: Observation) -> Observation:
        if self._schedule.mode != GUIDED or not self._live:
            return observation
        schedule, remainder = self._schedule, self._live[-1].actions[self._step - self._live[-1].start :]
        guide = Guide(remainder, schedule.delay, schedule.guidance or USUAL_GUIDANCE)
        return replace(observation, guide=guide) if len(remainder) else observation

    def _action_at(self, step: int) -> tuple[np.ndarray, tuple[int, int]]:
        schedule = self._schedule
        active = [
            each
            for each in self._live
            if (schedule.delay if each.number else 0) <= step - each.start < len(each.actions)
        ][-schedule.ensemble_window(self._horizon) :]
        actions = np.stack([each.actions[step - each.start] for each in active])
        origin = active[-1].number, step - active[-1].start
        if len(actions) == 1:
            return actions[0], origin
        exponents = (USUAL_COEFFICIENT if schedule.growth is None else schedule.growth) * np.arange(len(actions))
        average = np.average(actions, axis=0, weights=np.exp(exponents - exponents.max()))
        return np.where(self._grippers, actions[-1], average).astype(actions.dtype), origin
