"""An episode is a pure function of its key: all of its randomness is derived here."""

import hashlib
import json
from typing import Literal

from rollyard.specs import Frozen

Split = Literal["train", "validation", "test"]


class EpisodeKey(Frozen):
    task: str
    split: Split
    seed: int
    index: int
    sample: int = 0  # tells apart episodes that share one initial state

    def reset_seed(self) -> int:
        return _digest("scene", self.task, self.split, self.seed, self.index)

    def noise_key(self, step: int, purpose: str = "policy") -> int:
        return _digest(purpose, self.task, self.split, self.seed, self.index, self.sample, step)


def _digest(*parts: str | int) -> int:
    """63 bits, so that the value fits a signed integer in any peer. Stored results depend on it."""
    return int.from_bytes(hashlib.sha256(json.dumps(parts).encode()).digest()[:8], "big") >> 1
