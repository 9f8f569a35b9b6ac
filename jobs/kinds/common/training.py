"""What the kinds that end in checkpoints have in common."""

from typing import Annotated, Any

from pydantic import Field

from jobs.errors import BadParameters
from jobs.kind import Curve, P, RunKind
from jobs.models import Run
from jobs.params import NAME_IS_OPTIONAL, NOT_A_FLAG, STEP_MARK, NewName, field

MAX_CHECKPOINTS_PER_RUN = 200
TrainingSteps = Annotated[int, Field(ge=1, le=10_000_000), NOT_A_FLAG]
PRESETS_OWN = "Leave empty for the preset's own."
CheckpointName = Annotated[NewName | None, field(title="Checkpoint name", description=NAME_IS_OPTIONAL)]


def with_preset(params: P, preset: object, name: str) -> P:
    """Fills in the checkpoint's name, and the preset's value of each setting that was left empty."""
    filled = {key: getattr(params, key) or getattr(preset, key) for key in ("steps", "batch_size", "learning_rate")}
    return params.model_copy(update={"name": name, **filled})


def names_by_step(name: str, steps: int, every: int | None) -> dict[int, str]:
    """Names each checkpoint like name@1000, except the last, which has the plain name."""
    earlier = range(every, steps, every) if every else range(0)
    if len(earlier) >= MAX_CHECKPOINTS_PER_RUN:
        raise BadParameters({"save_every": f"A run saves at most {MAX_CHECKPOINTS_PER_RUN} checkpoints."})
    return {**{step: f"{name}{STEP_MARK}{step}" for step in earlier}, steps: name}


def checkpoints_context(run: Run) -> dict[str, Any]:
    """The context of templates/runs/checkpoints.html."""
    from jobs.results import validation  # SciPy would delay the start of every run

    candidates = validation.candidates(run)
    latest = [point for each in candidates[-1:] for point in each.points]
    return {
        "candidates": candidates,
        "verdicts": [point.against_start for point in latest if point.against_start],
        "live": run.active or any(each.pending for each in candidates),
    }


class TrainingKind(RunKind[P]):
    trains, preemptible = True, False
    curves = {
        "loss": Curve("Training loss", smooth=True),
        "validation_loss": Curve("Validation loss"),
        "steps_per_second": Curve("Steps per second", smooth=True),
    }

    def wants_all_gpus(self, run: Run) -> bool:
        return run.hosts > 1 or run.params.get("fsdp_devices", 1) != 1

    def finish(self, run: Run) -> dict[str, Any]:
        last = run.checkpoints.get(name=run.params["name"])
        return {"checkpoint": last.name, "steps": last.step, **last.info_json["metrics"]}

    def page_context(self, run: Run) -> dict[str, Any]:
        return checkpoints_context(run)
