"""The policy of evaluations that were pushed here, where no stored checkpoint has its weights."""

from dataclasses import dataclass
from typing import NoReturn, Self

from jobs.errors import BadParameters, RunFailed
from jobs.models import Checkpoint
from jobs.models.checkpoints import ReportedInfo
from jobs.serving.handle import RolloutContext
from jobs.serving.options import PolicyOptions
from jobs.serving.source import PolicySource


@dataclass(frozen=True, kw_only=True)
class Reported(PolicySource):
    what = "a policy of another home"
    training_advice = "Rollyard does not have its weights."
    page = "reported.html"

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> Self | None:
        return cls() if isinstance(checkpoint.info, ReportedInfo) else None

    @property
    def why_no_chunks(self) -> str:
        return f"Only the results of {self.name} were pushed here. Evaluate it where it ran, and push that run too."

    def check(self, options: PolicyOptions, delay: int = 0) -> NoReturn:
        raise BadParameters({"policy": self.why_no_chunks})

    def open(self, options: PolicyOptions, context: RolloutContext) -> NoReturn:
        raise RunFailed(self.why_no_chunks)
