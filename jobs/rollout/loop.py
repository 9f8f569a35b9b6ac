"""The one episode loop, shared by every kind of run that rolls out."""

import logging
import shutil
import time
from dataclasses import replace
from pathlib import Path

import numpy as np

from episodes.quality_flags import LARGEST_REWARD
from episodes.recorder import Recorder, write_info
from jobs.errors import RunFailed, is_disk_full
from jobs.processes.servers import ServerFailed
from jobs.rollout.progress import Progress
from jobs.rollout.settings import EpisodeSettings
from policies import base
from policies.action_checks import OUT_OF_BOUNDS, far_out_of_bounds
from policies.base import ConnectionLost, Decision, Needs, Policy, PolicyError, PolicyUnusable
from rollyard.env import protocol
from rollyard.errors import DeviceUnavailable
from rollyard.policy.observation import Observation
from rollyard.policy.openpi import choice_count
from rollyard.recording import TRUTH, EpisodeInfo
from simulators.client import EnvClient, Frame, SimulatorError, SimulatorLost, Start

logger = logging.getLogger(__name__)

_STEPS_PER_MESSAGE = 256  # the simulator answers with every step's state, in a message of limited size


class TimeoutTooShort(RunFailed):
    """It would cut off episodes that the step limit allows."""


def run_episode(env: EnvClient, policy: Policy, settings: EpisodeSettings, folder: Path) -> EpisodeInfo:
    """Rolls out one episode and records it in `folder`.

    A fault that ends only this episode gives the outcome `error`, with all that happened before it recorded.
    SimulatorLost, PolicyUnusable and a full disk say nothing about the episode, and are raised.
    After a lost connection to the policy it starts again, since the server has forgotten the steps so far.
    """
    for _ in range(settings.starts - 1):
        try:
            return _attempt(env, policy, settings, folder, last=False)
        except ConnectionLost as error:
            logger.warning("%s. Episode %s of %s starts again.", error, settings.key.index, settings.key.task)
            shutil.rmtree(folder)
    return _attempt(env, policy, settings, folder, last=True)


def _attempt(env: EnvClient, policy: Policy, settings: EpisodeSettings, folder: Path, *, last: bool) -> EpisodeInfo:
    info = EpisodeInfo(task=settings.key.task, key=settings.key, reset_token=settings.token())
    info.perturb = str(settings.condition)
    try:
        start = env.reset(settings.token())
        progress = Progress(start.stages, start.frame)
    except SimulatorError as error:
        return write_info(folder, info.model_copy(update={"outcome": "error", "error": str(error)}))
    if settings.timeout:
        steps = start.conditions[protocol.HORIZON]
        if settings.timeout < (needed := steps * start.specs.control_dt):
            raise TimeoutTooShort(
                f"episode_timeout is {settings.timeout:g} s, but the limit of {steps} steps "
                f"lasts {needed:g} s in real time. Raise it, or lower max_steps."
            )
    info.prompt, info.start_hash, info.conditions = start.prompt, start.start_hash, start.conditions
    rollout = _Rollout(env, policy, settings, start, progress, folder)
    try:
        final = rollout.run()
    except (SimulatorLost, ServerFailed, PolicyUnusable, DeviceUnavailable):
        raise
    except (PolicyError, SimulatorError) as error:
        info.outcome, info.error = "error", str(error)
        if not last and isinstance(error, ConnectionLost):
            rollout.recorder.finish(info)  # which closes its videos
            raise
    except Exception as error:
        if is_disk_full(error):
            raise
        logger.exception("Episode %s of %s raised", settings.key.index, settings.key.task)
        info.outcome, info.error = "error", f"{type(error).__name__}: {error}"
    else:
        info.solved_at_reset = rollout.solved_at_reset
        info.outcome, info.score = "success" if final.success else "failure", final.score
    info.metrics, info.prompts = rollout.metrics(), rollout.prompts
    return rollout.recorder.finish(progress.completed(info))


class _Rollout:
    def __init__(
        self, env: EnvClient, policy: Policy, settings: EpisodeSettings, start: Start, progress: Progress, folder: Path
    ) -> None:
        self._env, self._policy, self._settings, self._start = env, policy, settings, start
        stills = [camera for camera in start.specs.camera_names if settings.condition.may_still(camera)]
        self.recorder = Recorder(folder, start.specs, may_freeze=stills)
        self._progress = progress
        self.prompts: dict[int, str] = {}
        self.solved_at_reset = start.frame.goal_met and not settings.for_return
        self._began = time.perf_counter()
        self._inference_seconds: list[float] = []
        self._executed: list[np.ndarray] = []
        self._prompt = start.prompt
        self._out_of_bounds = 0

    def run(self) -> Frame:
        frame = self._start.frame
        self._record_observation(frame)
        # A goal that is met before the first action shows no skill, so the episode fails without running the policy.
        if not self.solved_at_reset:
            session = self._policy.session(self._settings.key, self._start.specs)
            needs = self._permitted(session.first_needs)
            frame = self._env.observe(self._cameras_at(0, needs), expert=needs.expert_action)
            self.recorder.add_frames(frame.images)
            while not frame.done:
                if self._settings.timeout and time.perf_counter() - self._began > self._settings.timeout:
                    raise PolicyError(f"The episode took more than its {self._settings.timeout:g} s")
                decision, prompt = session.act(self._observation(frame, needs)), self._prompt
                needs = self._permitted(decision.needs)
                frame = self._execute(decision, needs)
                if needs.on_new_prompt and self._prompt != prompt:
                    needs = replace(needs, cameras=tuple(dict.fromkeys(needs.cameras + needs.on_new_prompt)))
                    frame = self._with_frames(frame, needs.cameras)
            self._policy.end_episode()
        return self._with_frames(frame, self._start.specs.camera_names)

    def metrics(self) -> dict[str, float]:
        metrics = {"wall_seconds": time.perf_counter() - self._began}
        if self._inference_seconds:
            metrics["inference_calls"] = len(self._inference_seconds)
            metrics["inference_ms"] = 1000 * float(np.median(self._inference_seconds))
        if self._out_of_bounds:
            metrics[OUT_OF_BOUNDS] = self._out_of_bounds
        if len(self._executed) > 1:
            metrics["action_change"] = float(np.linalg.norm(np.diff(self._executed, axis=0), axis=1).mean())
        return metrics

    def _execute(self, decision: Decision, needs: Needs) -> Frame:
        """Executes the decision's actions, pausing only where the frame stride needs a frame."""
        actions = self._bounded(decision.actions)
        if (disturbed := self._env.disturbed(actions)) is not None:
            actions = self._bounded(disturbed)
            decision = decision if decision.labels is not None else replace(decision, labels=decision.actions)
        for name, value in decision.extras.items():
            self.recorder.add_extra(name, value)
        if decision.inference_seconds is not None:
            self._inference_seconds.append(decision.inference_seconds)
        sent = 0
        while True:
            step, stride = self.recorder.step, self._settings.frame_stride
            count = min(len(actions) - sent, _STEPS_PER_MESSAGE, stride - step % stride if stride else len(actions))
            wanted = needs if sent + count == len(actions) else Needs()
            cameras = self._cameras_at(step + count, wanted)
            for frame in self._env.step(actions[sent : sent + count], cameras, expert=wanted.expert_action):
                self._record(decision, sent, actions[sent], frame)
                sent += 1
            if frame.done or sent == len(actions):
                return frame

    def _record(self, decision: Decision, position: int, action: np.ndarray, frame: Frame) -> None:
        if frame.reward is not None and not abs(float(frame.reward)) <= LARGEST_REWARD:
            raise SimulatorError(
                f"The simulator's reward for step {self.recorder.step} is {frame.reward}. "
                f"A reward must be a finite number, of a size up to {LARGEST_REWARD:g}."
            )
        self._progress.add(frame)
        chunk, offset = decision.origins[position] if decision.origins else (None, None)
        label = None if decision.labels is None else decision.labels[position]
        self.recorder.add_action(
            action, label=label, reward=frame.reward, goal_met=frame.goal_met, chunk=chunk, offset=offset
        )
        self._record_observation(frame)
        self._executed.append(action)
        intended = decision.actions[position] if label is None else label  # before noise and clipping
        self._out_of_bounds += far_out_of_bounds(intended, self._start.specs.action)

    def _record_observation(self, frame: Frame) -> None:
        self.recorder.add_observation(frame.state, frame.sim_state, self._progress.latest)
        self.recorder.add_frames(frame.images)
        for name, value in frame.truth.items():
            self.recorder.add_extra(TRUTH + name, np.array(value, np.float32))
        if frame.prompt not in (None, self._prompt):
            self._prompt = self.prompts[self.recorder.step] = str(frame.prompt)

    def _with_frames(self, frame: Frame, cameras: tuple[str, ...]) -> Frame:
        if unseen := [name for name in cameras if name not in frame.images]:
            frame = replace(frame, images=frame.images | self._env.observe(unseen).images)
            self.recorder.add_frames(frame.images)
        return frame

    def _bounded(self, actions: np.ndarray) -> np.ndarray:
        """Clipped here and not in the simulator, so that the recording holds what was really executed."""
        spec = self._start.specs.action
        base.checked_actions(actions, spec.size)
        clipped = np.clip(actions, spec.low or -np.inf, spec.high or np.inf).astype(np.float32)
        if choice_count(spec.names):  # clipping would tie logits such as (2, 5), and the first would be executed
            misread = clipped.argmax(1) != (highest := np.argmax(actions, 1))
            clipped[misread] = np.eye(spec.size)[highest[misread]]
        return clipped

    def _cameras_at(self, step: int, needs: Needs) -> tuple[str, ...]:
        stride = self._settings.frame_stride
        return self._start.specs.camera_names if stride and step % stride == 0 else needs.cameras

    def _permitted(self, needs: Needs) -> Needs:
        if needs.expert_action and not self._policy.privileged:
            raise PolicyUnusable("The policy asks for the expert's action without declaring itself privileged.")
        return needs

    def _observation(self, frame: Frame, needs: Needs) -> Observation:
        return Observation(
            step=self.recorder.step,
            prompt=self._prompt,
            state=frame.state,
            images={name: frame.images[name] for name in needs.cameras},
            sim_state=frame.sim_state if self._policy.privileged else None,
            expert_action=frame.expert_action,
            step_limit=self._start.conditions[protocol.HORIZON],
        )
