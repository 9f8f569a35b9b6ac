"""A policy that is open for a rollout, with whatever had to be started for it."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

from jobs.rollout.settings import EpisodeSettings
from jobs.serving.external_servers import ServerUse
from policies.base import Policy
from rollyard.keys import EpisodeKey
from rollyard.specs import Specs
from simulators.client import EnvClient

SettingsFor = Callable[[EpisodeKey], EpisodeSettings]


@dataclass(frozen=True)
class RolloutContext:
    layout: str  # the observation mapping that external policies for this benchmark usually expect
    turn: ServerUse | None = None
    delay: int = 0
    batch: int = 1
    run_id: int | None = None  # given where the run's processes may share a server


class PolicyHandle:
    """A policy that runs within the run's process needs no more than this."""

    def __init__(
        self, policy: Policy | None = None, execution: dict[str, Any] | None = None, video_stride: int | None = None
    ) -> None:
        """A policy that looks at no camera gets a video only if it gives `video_stride`, in steps between frames."""
        self._policy, self._execution, self.video_stride = policy, execution or {}, video_stride
        self.wrappers: list[Callable[[Policy], Policy]] = []  # such as a residual head, or action noise
        self.acts_on_latents = False  # one of the wrappers does

    @property
    def unwrapped(self) -> Policy:
        assert self._policy is not None
        return self._policy

    @property
    def policy(self) -> Policy:
        policy = self.unwrapped
        for wrap in self.wrappers:
            policy = wrap(policy)
        return policy

    @property
    def execution(self) -> dict[str, Any]:
        """The settings that differ from the policy's defaults, and so give it a leaderboard row of its own."""
        return dict(self._execution)

    @property
    def trained_specs(self) -> Specs | None:
        return None

    def preflight(self, env: EnvClient, tasks: Sequence[str], settings_for: SettingsFor) -> list[dict[str, Any]]:
        """Checks of a live observation against what the policy was trained on, as plain data."""
        return []

    def server_has_died(self) -> bool:
        return False

    def as_on_a_robot(self) -> AbstractContextManager[Policy]:
        """The unwrapped policy, which meanwhile computes nothing that serves only the recording."""
        return nullcontext(self.unwrapped)

    def set_delay(self, steps: int) -> None:
        """Only a policy that infers chunks can be delayed."""

    def hang_up(self) -> None:
        """Closes its connection, if it has one. The next episode opens another."""

    def close(self) -> None:
        self.unwrapped.close()
