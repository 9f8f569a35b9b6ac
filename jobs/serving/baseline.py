"""`expert` and `zero`: the ceiling and the floor of a leaderboard."""

from contextlib import nullcontext
from typing import Self

from jobs.errors import BadParameters
from jobs.models import Benchmark
from jobs.params import EXPERT, ZERO
from jobs.serving.handle import PolicyHandle, RolloutContext
from jobs.serving.options import PolicyOptions
from jobs.serving.source import Capabilities, OpenChunkPolicy, PolicySource, Turn
from policies.baselines import ExpertPolicy, ZeroChunkPolicy, ZeroPolicy
from policies.chunking import Schedule
from policies.controller.perception import Teacher
from rollyard.specs import Specs


class Baseline(PolicySource):
    what = "a baseline"

    @classmethod
    def named(cls, name: str) -> Self | None:
        return cls() if name in (EXPERT, ZERO) else None

    @property
    def capabilities(self) -> Capabilities:
        return Capabilities(privileged=True, options=["perceive_every"]) if self.name == EXPERT else Capabilities()

    def check_schedule(self, schedule: Schedule) -> None:
        """`zero` does the same under any schedule, so it is the floor of a delayed leaderboard too."""
        if self.name == EXPERT and schedule.delay:
            raise BadParameters({"delay": "The expert infers no action chunks, so it cannot be delayed."})

    def open(self, options: PolicyOptions, context: RolloutContext) -> PolicyHandle:
        if self.name == ZERO:
            return PolicyHandle(ZeroPolicy(), video_stride=64)  # nothing moves much
        if options.perceive_every:
            return PolicyHandle(Teacher(options.perceive_every), {"perceive_every": options.perceive_every}, 8)
        return PolicyHandle(ExpertPolicy(), video_stride=8)

    def chunk_policy(self, specs: Specs, turn: Turn, benchmark: Benchmark | None = None) -> OpenChunkPolicy:
        return nullcontext(ZeroChunkPolicy(specs)) if self.name == ZERO else super().chunk_policy(specs, turn)
