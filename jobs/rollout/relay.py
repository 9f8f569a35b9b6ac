"""Stands between an external evaluator and a policy for one episode: supplies the prompt, and records every step."""

import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from episodes.recorder import Recorder
from policies.action_checks import OUT_OF_BOUNDS, far_out_of_bounds
from policies.base import Policy, PolicyError
from policies.serving import behavior
from policies.serving.layouts import LAYOUTS
from rollyard.keys import EpisodeKey
from rollyard.policy.mapping import value_at
from rollyard.policy.observation import Observation
from rollyard.specs import CameraSpec, Specs, VectorSpec

_MAPPING = LAYOUTS["behavior"]


class Relay:
    """Handles requests in BEHAVIOR's protocol. It sends no chunks, since the steps within one would go unrecorded."""

    def __init__(
        self, policy: Policy, trained: Specs | None, key: EpisodeKey, prompt: str, folder: Path, frame_stride: int
    ) -> None:
        self._policy, self._key, self._prompt, self._folder, self._stride = policy, key, prompt, folder, frame_stride
        self._trained = trained
        self.recorder: Recorder | None = None
        self.specs: Specs | None = None
        self.failure: Exception | None = None
        self.last_request_at = time.monotonic()
        self.steps = self.out_of_bounds = 0
        self.inference_seconds: list[float] = []
        self._queue: behavior.ActionQueue | None = None
        self._their_names: dict[str, str] = {}
        self._over = False

    def metadata(self) -> dict[str, Any]:
        return {}

    def answer(self, request: dict[str, Any]) -> dict[str, Any] | None:
        try:
            if self.failure is not None:
                raise self.failure  # a client that asks again must not get an action
            if behavior.RESET in request:
                self._over = self.steps > 0
                return None
            return self._step(request)
        except Exception as error:
            self.failure = error
            raise
        finally:
            self.last_request_at = time.monotonic()

    def end_episode(self) -> None:
        """Call it once the evaluator has exited."""
        if self.failure is None and self.steps:
            try:
                self._policy.end_episode()
            except PolicyError as error:
                self.failure = error

    def metrics(self) -> dict[str, float]:
        metrics: dict[str, float] = {OUT_OF_BOUNDS: self.out_of_bounds} if self.out_of_bounds else {}
        if self.inference_seconds:
            metrics["inference_ms"] = 1000 * float(np.median(self.inference_seconds))
        return metrics

    def _step(self, request: dict[str, Any]) -> dict[str, Any]:
        parts, batched = behavior.environments(request)
        if self._over or len(parts) > 1:
            raise ValueError("it runs more than one episode, and its recipe must ask for exactly one")
        present = tuple(each for each in _MAPPING.cameras if value_at(parts[0], each.key) is not None)
        seen = _MAPPING.model_copy(update={"cameras": present}).unpack(parts[0], self.steps, self._prompt)
        if self.recorder is None or self._queue is None:
            self.specs = _specs_of(seen)
            self.recorder = Recorder(self._folder, self.specs)
            self._queue = behavior.ActionQueue(self._policy.session(self._key, self._with_trained_names(self.specs)))
        self.recorder.add_observation(seen.state)
        if self.steps % self._stride == 0 or (not self._queue.queued and self._queue.needs.cameras):
            self.recorder.add_frames(seen.images)
        images = {self._their_names.get(name, name): pixels for name, pixels in seen.images.items()}
        observation = replace(seen, images=images, extras=behavior.other_arrays(parts[0]))
        action, origin, decision = self._queue.move(observation)
        if decision is not None:
            for name, value in decision.extras.items():
                self.recorder.add_extra(name, value)
            self.inference_seconds += filter(None, [decision.inference_seconds])
        chunk, offset = origin or (None, None)
        self.recorder.add_action(action, chunk=chunk, offset=offset)
        self.steps += 1
        self.out_of_bounds += far_out_of_bounds(action, behavior.R1_PRO_ACTION)
        action = action.astype(np.float32)
        return {behavior.ACTION: action[None] if batched else action}

    def _with_trained_names(self, specs: Specs) -> Specs:
        """A policy trained on an import has its own names for head, left wrist and right wrist, in this order."""
        if self._trained:
            ours = {each.key: str(each.camera) for each in _MAPPING.cameras}
            self._their_names = {ours[each.key]: str(each.camera) for each in _MAPPING.fitted(self._trained).cameras}
        cameras = [
            each.model_copy(update={"name": self._their_names.get(each.name, each.name)}) for each in specs.cameras
        ]
        return specs.model_copy(update={"cameras": tuple(cameras)})


def _specs_of(seen: Observation) -> Specs:
    cameras = [CameraSpec(name=name, height=each.shape[0], width=each.shape[1]) for name, each in seen.images.items()]
    return Specs(
        cameras=tuple(cameras),
        state=VectorSpec(names=tuple(f"proprio_{place}" for place in range(len(seen.state)))),
        action=behavior.R1_PRO_ACTION,
        control_dt=behavior.CONTROL_DT,
    )
