"""Rolls a policy out with noise on its actions."""

from jobs.kinds.collect.spec import CollectParams
from jobs.kinds.common.rollout_executor import RolloutExecutor
from jobs.queue.claims import Claim
from jobs.serving.handle import PolicyHandle
from policies.baselines import NoisyPolicy


class CollectExecutor(RolloutExecutor[CollectParams]):
    def frame_stride(self, handle: PolicyHandle) -> int | None:
        return None if self.params.perceive_every else self.params.frame_stride

    def open_policy(self, claim: Claim) -> PolicyHandle:
        handle = super().open_policy(claim)
        if self.params.noise:
            handle.wrappers.append(lambda policy: NoisyPolicy(policy, self.params.noise))
        return handle
