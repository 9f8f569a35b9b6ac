"""The trainings that made a checkpoint, from the first to its own."""

from dataclasses import dataclass
from typing import Any

from jobs.kind import run_kinds
from jobs.models import Checkpoint

_NAME_THE_PARENT = ("policy", "init_from")


@dataclass(frozen=True)
class Training:
    title: str  # empty for the first
    run: int | None
    step: int | None  # at which the weights were taken
    params: dict[str, Any]  # only those that have an effect on the weights
    dataset_episodes: int | None = None


def trainings(checkpoint: Checkpoint) -> list[Training]:
    """A checkpoint that was made elsewhere stands for itself, by its name."""
    lineage, parent = checkpoint.info.lineage, checkpoint.parent
    earlier = trainings(parent) if parent else []
    if (run := checkpoint.run) and (settings := run.spec.training_settings(run)):
        episodes = run.dataset.episode_count if run.dataset else None
        return [*earlier, Training("", run.pk, checkpoint.step, settings, episodes)]
    # GRPO's checkpoints carry their start's lineage, with their own inside it.
    if own := lineage.get("reinforced"):
        earlier = earlier or [_training("", lineage, None, parent_known=False)]
        return [*earlier, _training("GRPO", own, checkpoint.step, parent_known=bool(parent))]
    if "params" not in lineage:
        return [*earlier, Training("", lineage.get("run"), checkpoint.step, {"checkpoint": checkpoint.name})]
    title = "" if parent is None else "head" if checkpoint.needs_parent else "fine-tuning"
    return [*earlier, _training(title, lineage, checkpoint.step, parent_known=bool(parent))]


def _training(title: str, lineage: dict[str, Any], step: int | None, *, parent_known: bool) -> Training:
    """A known parent's name is left out, so that parents which differ only in their seed count as one method."""
    left_out = [name for kind in run_kinds.loaded().values() for name in kind.bookkeeping]
    if parent_known:
        left_out += _NAME_THE_PARENT
    params = {name: value for name, value in lineage.get("params", {}).items() if name not in left_out}
    return Training(title, lineage.get("run"), step, params, lineage.get("dataset_episodes"))
