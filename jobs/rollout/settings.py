"""What decides one episode. It is apart from the loop, whose video encoder the web process must not load."""

from dataclasses import dataclass
from typing import Any

from policies.base import STARTS_PER_EPISODE
from rollyard.env import protocol
from rollyard.keys import EpisodeKey


@dataclass(frozen=True)
class EpisodeSettings:
    key: EpisodeKey
    max_steps: int | None = None  # None keeps the simulator's step limit
    success_rule: str = protocol.EVER
    frame_stride: int | None = None  # render all cameras every so many steps, beyond what the policy asks for
    timeout: float | None = None  # in wall-clock seconds
    for_return: bool = False  # rewards are earned even where the goal holds at reset, so the policy runs there too
    starts: int = STARTS_PER_EPISODE  # that it gets while the connection to the policy keeps being lost

    def token(self) -> dict[str, Any]:
        published = self.key.split == "test" and self.key.seed == 0
        return {
            protocol.FIXED_START: self.key.index if published else None,
            protocol.TASK: self.key.task,
            protocol.SEED: self.key.reset_seed(),
            protocol.MAX_STEPS: self.max_steps,
            protocol.SUCCESS_RULE: self.success_rule,
        }
