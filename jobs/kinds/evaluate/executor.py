"""Rolls a policy out, with an inference delay if one is given or is to be measured."""

import math
import statistics
import time

from django.template.defaultfilters import pluralize

from jobs.kinds.common.rollout_executor import RolloutExecutor
from jobs.kinds.evaluate.planning import MEASURED, EvaluateParams
from jobs.queue.claims import Claim
from jobs.rollout.settings import EpisodeSettings
from jobs.serving.handle import PolicyHandle
from policies.base import Policy
from rollyard.keys import EpisodeKey
from rollyard.policy.observation import Observation
from simulators.client import EnvClient

_WARM_UPS, _TIMED = 2, 9  # inferences


class EvaluateExecutor(RolloutExecutor[EvaluateParams]):
    def frame_stride(self, handle: PolicyHandle) -> int | None:
        return self.params.frame_stride or handle.video_stride

    def open_policy(self, claim: Claim) -> PolicyHandle:
        self.delay = 0 if isinstance(self.params.delay, str) else self.params.delay
        self.batch = self.params.batch or 1
        return super().open_policy(claim)

    def before_first_episode(self, claim: Claim, handle: PolicyHandle) -> None:
        """The first worker's measurement becomes the run's parameter, so that all episodes and any clone share it."""
        super().before_first_episode(claim, handle)
        if self.params.delay != MEASURED:
            return
        settings = self.episode_settings(EpisodeKey(task=self.benchmark.tasks[0], split="train", seed=0, index=0))
        with handle.as_on_a_robot() as policy:
            seconds, steps = _measure_delay(self.simulator.client, policy, settings)
        with claim.writing() as run:
            if run.params["delay"] == MEASURED:
                run.params["delay"], took = steps, f"{1000 * seconds:.3g} ms"
                run.update(params=run.params)
                claim.warn(f"An inference took {took}, so the delay is {steps} step{pluralize(steps)}.")
        self.delay = run.params["delay"]
        handle.set_delay(self.delay)


def _measure_delay(env: EnvClient, policy: Policy, settings: EpisodeSettings) -> tuple[float, int]:
    """The median seconds of an inference, round trip included, and the simulated steps that begin meanwhile."""
    start, seconds = env.reset(settings.token()), []
    frame = env.observe(start.specs.camera_names)
    for _ in range(_WARM_UPS + _TIMED):
        session = policy.session(settings.key, start.specs)
        began = time.perf_counter()
        session.act(Observation(0, start.prompt, frame.state, frame.images))
        seconds.append(time.perf_counter() - began)
        policy.end_episode()
    latency = statistics.median(seconds[_WARM_UPS:])
    return latency, math.ceil(latency / start.specs.control_dt)
