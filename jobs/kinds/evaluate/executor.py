"""Rolls a policy out, with an inference delay if one is given or is to be measured."""

from django.template.defaultfilters import pluralize

from jobs.kinds.common.rollout_executor import RolloutExecutor
from jobs.kinds.evaluate.spec import MEASURED, EvaluateParams
from jobs.queue.claims import Claim
from jobs.rollout.latency import measure_delay
from jobs.serving.handle import PolicyHandle
from rollyard.keys import EpisodeKey


class EvaluateExecutor(RolloutExecutor[EvaluateParams]):
    def frame_stride(self, handle: PolicyHandle) -> int | None:
        return self.params.frame_stride or handle.video_stride

    def open_policy(self, claim: Claim) -> PolicyHandle:
        self.delay, self.batch = 0 if isinstance(self.params.delay, str) else self.params.delay, self.params.batch or 1
        return super().open_policy(claim)

    def introduce(self, claim: Claim, handle: PolicyHandle) -> None:
        """The first worker's measurement becomes the run's parameter, so that all episodes and any clone share it."""
        super().introduce(claim, handle)
        if self.params.delay != MEASURED:
            return
        settings = self.episode_settings(EpisodeKey(task=self.benchmark.tasks[0], split="train", seed=0, index=0))
        seconds, steps = measure_delay(self.simulator.client, handle.unwrapped, settings)
        with claim.writing() as run:
            self.delay = steps if run.params["delay"] == MEASURED else run.params["delay"]
            if run.params["delay"] == MEASURED:
                run.update(params=run.params | {"delay": steps})
                claim.warn(
                    f"An inference took {1000 * seconds:.3g} ms, so the delay is {steps} step{pluralize(steps)}."
                )
        handle.set_delay(self.delay)
