"""The Actor of every back end that infers chunks. One chunk is one transition."""

import pkgutil
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from policies.base import Chunk, PolicyUnusable, Session, checked_numbers
from policies.checkpoint import read_info
from policies.chunking import ChunkSession, Schedule
from policies.registry import backends
from policies.reinforcement.contract import OLD_LOG_PROB, Actor, DifferentiableChunks, Rows, StochasticChunks, Tuning
from policies.reinforcement.gaussian import GaussianChunks
from policies.samples import observations
from policies.serving.remote import spec_mismatches
from rollyard.keys import EpisodeKey
from rollyard.policy.observation import Observation
from rollyard.recording import Recording
from rollyard.specs import Specs

DRAW, ACTION_LOG_PROBS = "draw", "action_log_probs"  # streams, with a value for each chunk
_EXECUTED = "executed"  # (rows, horizon) bool


class _Antithetic(np.random.Generator):
    """Antithetic samples: every second episode of a group gets the negated noise of the one before, to cut variance."""

    def standard_normal(self, *args: Any, **kwargs: Any) -> Any:
        return -super().standard_normal(*args, **kwargs)


class ChunkActor(Actor):
    def __init__(self, folder: Path, tuning: Tuning) -> None:
        self._folder, self._tuning, self._info = folder, tuning, read_info(folder)
        self._model = self._load()

    def session(self, key: EpisodeKey, specs: Specs) -> Session:
        info = self._info
        if problems := spec_mismatches(info.specs, specs):
            raise PolicyUnusable(f"The policy does not fit this benchmark. {' '.join(problems)}")
        pair_key = key.model_copy(update={"sample": key.sample - key.sample % 2})
        generator = _Antithetic if key.sample % 2 else np.random.Generator

        def infer_chunk(seen: Observation) -> Chunk:
            inputs = {name: values[None] for name, values in info.transforms.inputs(seen).items()}
            random = generator(np.random.PCG64(pair_key.noise_key(seen.step)))
            chunk, draw, log_probs = (each[0] for each in self._model.explore(inputs, random))
            actions = checked_numbers(info.transforms.action.restore(chunk), "actions")
            return Chunk(actions, {DRAW: draw, ACTION_LOG_PROBS: log_probs})

        return ChunkSession(infer_chunk, info.specs.camera_names, specs.action, Schedule(), info.execute)

    def transitions(self, recording: Recording) -> Rows:
        steps, draws = recording.stream(DRAW)
        transforms, starts = self._info.transforms, set(steps.tolist())
        seen = [transforms.inputs(each) for each in observations(recording, transforms.cameras) if each.step in starts]
        executed = np.zeros((len(steps), self._info.horizon), bool)
        executed[recording.column("chunk"), recording.column("offset")] = True
        return {
            **{name: np.stack([each[name] for each in seen]) for name in seen[0]},
            DRAW: draws,
            _EXECUTED: executed,
            OLD_LOG_PROB: (recording.stream(ACTION_LOG_PROBS)[1] * executed).sum(1),
        }

    def log_probs(self, rows: Rows) -> np.ndarray:
        return _scored(self._model, rows)

    def reference_log_probs(self, rows: Rows) -> np.ndarray:
        return _scored(self._reference, rows)

    def ascend(self, rows: Rows, weights: np.ndarray) -> None:
        self._model.ascend(_inputs(rows), rows[DRAW], (weights[:, None] * rows[_EXECUTED]).astype(np.float32))

    def save(self, folder: Path) -> None:
        self._model.save(folder)

    def resume(self, folder: Path) -> None:
        self._model.resume(folder)

    @cached_property
    def _reference(self) -> StochasticChunks:
        return self._load()

    def _load(self) -> StochasticChunks:
        if (trainer := backends.get(self._info.backend).tuner) is None:
            raise PolicyUnusable(f"The back end '{self._info.backend}' gives neither log-probabilities nor gradients.")
        model = pkgutil.resolve_name(trainer)(self._folder, self._info, self._tuning)
        return GaussianChunks(model, self._tuning.noise) if isinstance(model, DifferentiableChunks) else model


def _inputs(rows: Rows) -> Rows:
    return {name: rows[name] for name in ("images", "state", "tokens")}


def _scored(model: StochasticChunks, rows: Rows) -> np.ndarray:
    return (model.log_probs(_inputs(rows), rows[DRAW]) * rows[_EXECUTED]).sum(1)
