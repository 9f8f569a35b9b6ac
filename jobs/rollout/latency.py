"""Turns a policy's latency into a delay in simulated steps."""

import math
import statistics
import time

from jobs.rollout.settings import EpisodeSettings
from policies.base import Policy
from rollyard.policy.observation import Observation
from simulators.client import EnvClient

_WARM_UPS, _TIMED = 2, 9


def measure_delay(env: EnvClient, policy: Policy, plan: EpisodeSettings) -> tuple[float, int]:
    """The median seconds of a plan, round trip included, and the steps that begin meanwhile."""
    start, seconds = env.reset(plan.token()), []
    frame = env.observe(start.specs.camera_names)
    for _ in range(_WARM_UPS + _TIMED):
        session = policy.session(plan.key, start.specs)
        began = time.perf_counter()
        session.act(Observation(0, start.prompt, frame.state, frame.images))
        seconds.append(time.perf_counter() - began)
        policy.end_episode()
    latency = statistics.median(seconds[_WARM_UPS:])
    return latency, math.ceil(latency / start.specs.control_dt)
