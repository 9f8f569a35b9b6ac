"""The trainings that made a checkpoint, from the first to its own."""

from dataclasses import dataclass
from typing import Any

from jobs.kinds.train import BOOKKEEPING
from jobs.models import Checkpoint

_NO_EFFECT = (*BOOKKEEPING, "keep_groups", "feature_servers")
_NAME_THE_PARENT = ("policy", "init_from")


@dataclass(frozen=True)
class Training:
    title: str  # empty for the first
    run: int | None
    step: int | None  # at which the weights were taken
    params: dict[str, Any]  # that have an effect on the weights
    dataset_episodes: int | None = None


def trainings(checkpoint: Checkpoint) -> list[Training]:
    """A checkpoint that was made elsewhere stands for itself, by its name."""
    lineage, parent = checkpoint.info.get("lineage", {}), checkpoint.parent
    earlier = trainings(parent) if parent else []
    # GRPO's checkpoints carry their start's lineage, with their own inside it.
    if own := lineage.get("reinforced"):
        earlier = earlier or [_training("", lineage, None, parent_known=False)]
        return [*earlier, _training("GRPO", own, checkpoint.step, parent_known=bool(parent))]
    if "params" not in lineage:
        return [*earlier, Training("", lineage.get("run"), checkpoint.step, {"checkpoint": checkpoint.name})]
    title = "" if parent is None else "head" if checkpoint.is_correction else "fine-tuning"
    return [*earlier, _training(title, lineage, checkpoint.step, parent_known=bool(parent))]


def _training(title: str, lineage: dict[str, Any], step: int | None, *, parent_known: bool) -> Training:
    """A known parent is told by its own training, so that its name does not tell its seeds apart."""
    left_out = (*_NO_EFFECT, *_NAME_THE_PARENT) if parent_known else _NO_EFFECT
    params = {name: value for name, value in lineage.get("params", {}).items() if name not in left_out}
    return Training(title, lineage.get("run"), step, params, lineage.get("dataset_episodes"))
