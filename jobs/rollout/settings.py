"""What decides one episode. It is apart from the loop, whose video encoder the web process must not load."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from policies.base import STARTS_PER_EPISODE
from rollyard.env import protocol
from rollyard.keys import EpisodeKey
from simulators.perturbations import tokens
from simulators.perturbations.condition import Condition


@dataclass(frozen=True)
class EpisodeSettings:
    key: EpisodeKey
    max_steps: int | None = None  # None keeps the simulator's step limit
    success_rule: str = protocol.EVER
    frame_stride: int | None = None  # render all cameras every so many steps, beyond what the policy asks for
    timeout: float | None = None  # in wall-clock seconds
    for_return: bool = False  # rewards are earned even where the goal holds at reset, so the policy runs there too
    starts: int = STARTS_PER_EPISODE  # that it gets while the connection to the policy keeps being lost
    perturb: str = ""  # a condition, such as "light:0.5" or "light:0.4..1"

    @cached_property
    def condition(self) -> Condition:
        """With the level that this episode draws from each range."""
        return Condition.parse(self.perturb).drawn(self._perturb_seed)

    @property
    def _perturb_seed(self) -> int:
        return self.key.noise_key(0, "perturb")

    def token(self) -> dict[str, Any]:
        published = self.key.split == "test" and self.key.seed == 0
        return {
            protocol.FIXED_START: self.key.index if published else None,
            protocol.TASK: self.key.task,
            protocol.SEED: self.key.reset_seed(),
            protocol.MAX_STEPS: self.max_steps,
            protocol.SUCCESS_RULE: self.success_rule,
            **tokens.keys_for(self.condition, self._perturb_seed),
        }
