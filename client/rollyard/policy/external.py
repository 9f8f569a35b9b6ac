"""An external checkpoint: checkpoint.json, and the training tool's own files under `weights/`."""

from typing import Any, Literal

from pydantic import BaseModel

from rollyard.policy.mapping import ObservationMapping
from rollyard.specs import Frozen, Specs

WEIGHTS = "weights"
# A dimension whose 1st to 99th percentile span less than this is treated as constant.
MIN_SPAN = 0.01


class Spread(Frozen):
    """Where most values of each dimension lay in training."""

    low: tuple[float, ...]
    high: tuple[float, ...]


class Statistics(Frozen):
    state: Spread | None = None
    action: Spread | None = None


class ExternalInfo(BaseModel):
    """The checkpoint.json of an external checkpoint. The shims read it too."""

    format_version: int = 1
    backend: Literal["recipe"] = "recipe"
    recipe: str
    config: dict[str, Any]  # the recipe's own parameters
    mapping: ObservationMapping
    specs: Specs | None = None  # of its training data, if that is known
    statistics: Statistics | None = None
    trained_here: bool = False  # on an export of ours, which then decided what the model reads
    step: int = 0
    metrics: dict[str, float] = {}
    lineage: dict[str, Any] = {}
