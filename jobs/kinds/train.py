"""`train`: fits a policy to a dataset, and registers its checkpoints."""

from typing import Annotated, Any, Literal

from pydantic import Field

from episodes.registry import UnknownName
from jobs import benchmarks, outputs
from jobs.errors import BadParameters
from jobs.kinds.registry import Plan, RunKind
from jobs.models import Output, Run
from jobs.params import NOT_A_FLAG, STEP_MARK, EpisodeCount, Line, NewName, Params, Seed, field
from policies.registry import find_preset

MAX_CHECKPOINTS_PER_RUN = 200
# The parameters that have no effect on the weights.
BOOKKEEPING = ("name", "save_every", "validate_on", "validation_episodes")

TrainingSteps = Annotated[int, Field(ge=1, le=10_000_000), NOT_A_FLAG]
_PRESETS_OWN = "Leave empty for the preset's own."


class TrainParams(Params):
    dataset: Line = field(
        title="Dataset", description="One that is still being collected works too.", choices="dataset"
    )
    preset: Line = field("tiny", title="Preset", choices="preset")
    steps: TrainingSteps | None = field(None, title="Training steps", description=_PRESETS_OWN)
    name: NewName | None = field(None, title="Checkpoint name", description="Leave empty to have one chosen.")
    save_every: TrainingSteps | None = field(
        None, title="Save every", description="Steps between checkpoints, named like name@1000. Empty saves the last."
    )
    validate_on: Line | None = field(
        None,
        title="Validate on",
        description="Evaluates every saved checkpoint on this benchmark's validation scenes, on another worker.",
        choices="benchmark",
    )
    validation_episodes: EpisodeCount = field(10, title="Validation episodes per task", advanced=True)
    seed: Seed = field(0, title="Seed", advanced=True)
    batch_size: Annotated[int, Field(ge=1, le=8192), NOT_A_FLAG] | None = field(
        None, title="Batch size", description=_PRESETS_OWN, advanced=True
    )
    learning_rate: Annotated[float, Field(gt=0, le=1), NOT_A_FLAG] | None = field(
        None, title="Peak learning rate", description=_PRESETS_OWN, advanced=True
    )
    state_encoding: Literal["continuous", "bins"] | None = field(
        None, title="State encoding", description="One continuous token, or a 256-bin token per value.", advanced=True
    )


def checkpoint_names(params: TrainParams) -> dict[int, str]:
    """Step → name, for a planned run. The last checkpoint has the plain name."""
    steps = params.steps or 0
    earlier = range(params.save_every, steps, params.save_every) if params.save_every else range(0)
    if len(earlier) >= MAX_CHECKPOINTS_PER_RUN:
        raise BadParameters({"save_every": f"A run saves at most {MAX_CHECKPOINTS_PER_RUN} checkpoints."})
    return {**{step: f"{params.name}{STEP_MARK}{step}" for step in earlier}, steps: str(params.name)}


def plan(params: TrainParams) -> Plan:
    try:
        _, preset = find_preset(params.preset)
    except UnknownName as error:
        raise BadParameters({"preset": str(error)}) from error
    dataset = outputs.find(Output.DATASET, params.dataset, field="dataset")
    params = params.model_copy(
        update={
            "name": params.name or outputs.unused_name(Output.CHECKPOINT, f"{params.preset}-{params.dataset}"),
            "steps": params.steps or preset.steps,
            "batch_size": params.batch_size or preset.batch_size,
            "learning_rate": params.learning_rate or preset.learning_rate,
        }
    )
    names = checkpoint_names(params).values()
    return Plan(
        title=f"Train {params.name}",
        params=params,
        items={"train": {}},
        needs=[dataset],
        makes=[(Output.CHECKPOINT, name) for name in reversed(names)],
        followers=[("evaluate", _validation(params, name)) for name in names if params.validate_on],
    )


def _validation(params: TrainParams, checkpoint: str) -> dict[str, Any]:
    try:
        benchmark = benchmarks.find(str(params.validate_on))
    except BadParameters as error:
        raise BadParameters({"validate_on": error.errors["benchmark"]}) from error
    return {
        "policy": checkpoint,
        "benchmark": benchmark.name,
        "split": "validation",
        "episodes": params.validation_episodes,
    }


def finish(run: Run) -> dict[str, Any]:
    last = run.checkpoints.get(name=run.params["name"])
    return {"checkpoint": last.name, "steps": last.step, **last.info["metrics"]}


KIND = RunKind(
    title="Train",
    description="Fit a vision-language-action policy to a dataset.",
    params=TrainParams,
    plan=plan,
    executor="jobs.executors.train:TrainExecutor",
    finish=finish,
)
