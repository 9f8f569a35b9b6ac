"""A checkpoint that was uploaded without a recipe. It can be downloaded, but nothing can load it."""

from dataclasses import dataclass
from typing import NoReturn, Self

from jobs.errors import BadParameters, RunFailed
from jobs.models import Checkpoint
from jobs.models.checkpoints import StoredInfo
from jobs.serving.handle import RolloutContext
from jobs.serving.options import PolicyOptions
from jobs.serving.source import PolicySource


@dataclass(frozen=True, kw_only=True)
class OnlyStored(PolicySource):
    what = "an upload without a recipe"
    training_advice = "Download it, and train it with your own script."
    page = "stored.html"

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> Self | None:
        return cls() if isinstance(checkpoint.info, StoredInfo) else None

    @property
    def why_no_chunks(self) -> str:
        return (
            f"{self.name} was uploaded without a recipe, so no worker knows how to load it. Upload it again with "
            "`recipe=`, or evaluate it in your own process with `rollyard.evaluate`."
        )

    def check(self, options: PolicyOptions, delay: int = 0) -> NoReturn:
        raise BadParameters({"policy": self.why_no_chunks})

    def open(self, options: PolicyOptions, context: RolloutContext) -> NoReturn:
        raise RunFailed(self.why_no_chunks)
