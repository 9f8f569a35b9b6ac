"""Rolls a policy out under a preset, once it is sure that the policy gets the preset's observation mapping."""

from jobs.errors import RunFailed
from jobs.kinds.evaluate.executor import EvaluateExecutor
from jobs.kinds.evaluate.preset_spec import keeps_its_mapping
from jobs.queue.claims import Claim
from jobs.recipes.presets import Preset
from jobs.serving.handle import PolicyHandle
from policies.serving.remote import RemotePolicy


class PresetExecutor(EvaluateExecutor):
    def before_first_episode(self, claim: Claim, handle: PolicyHandle) -> None:
        """A server may name its own mapping, which is not known before it answers."""
        policy, wanted = handle.unwrapped, self.params.layout
        if wanted and isinstance(policy, RemotePolicy) and policy.mapping.name != wanted:
            raise RunFailed(keeps_its_mapping(self.source.name, Preset.model_validate(self.run.preset)))
        super().before_first_episode(claim, handle)
