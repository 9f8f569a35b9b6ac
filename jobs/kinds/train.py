"""`train`: fits a policy to a dataset, and registers its checkpoints."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import Field

from episodes.registry import UnknownName
from episodes.specs import Specs
from jobs import benchmarks, outputs
from jobs.errors import BadParameters
from jobs.kinds import playing
from jobs.kinds.registry import Plan, RunKind
from jobs.models import Checkpoint, Dataset, Output, Run
from jobs.params import (
    NOT_A_FLAG,
    STEP_MARK,
    BatchSize,
    EpisodeCount,
    LearningRate,
    Line,
    NewName,
    Params,
    Seed,
    Weights,
    field,
)
from policies.layout import Layout
from policies.registry import BackendEntry, Preset, find_preset
from policies.samples import fine_tuning_problem, mixing_problem

MAX_CHECKPOINTS_PER_RUN = 200
# The parameters that have no effect on the weights, beyond rounding.
BOOKKEEPING = (
    "name",
    "save_every",
    "validate_on",
    "validation_episodes",
    "resume_every",
    "wandb_project",
    "hosts",
    "fsdp_devices",
    "accumulate",
    "save_interval",
    "log_every",
)

TrainingSteps = Annotated[int, Field(ge=1, le=10_000_000), NOT_A_FLAG]
PRESETS_OWN = "Leave empty for the preset's own."


class TrainParams(Params):
    dataset: Line = field(
        title="Dataset", description="One that is still being collected works too.", choices="dataset"
    )
    preset: Line = field("tiny", title="Preset", choices="preset")
    steps: TrainingSteps | None = field(None, title="Training steps", description=PRESETS_OWN)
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
    batch_size: BatchSize | None = field(None, title="Batch size", description=PRESETS_OWN, advanced=True)
    learning_rate: LearningRate | None = field(None, title="Peak learning rate", description=PRESETS_OWN, advanced=True)
    state_encoding: Literal["continuous", "bins"] | None = field(
        None, title="State encoding", description="One continuous token, or a 256-bin token per value.", advanced=True
    )
    init_from: Line | None = field(
        None,
        title="Fine-tune from",
        description="A checkpoint, whose preset, cameras and statistics then hold.",
        choices="checkpoint",
        advanced=True,
    )
    augment: Literal["auto", "on", "off"] = field(
        "off", title="Image augmentation", description="Auto: on if any frames are compressed video.", advanced=True
    )
    hosts: Annotated[int, Field(ge=1, le=256), NOT_A_FLAG] = field(
        1, title="Hosts", description="Workers that train together. It starts when all are free.", advanced=True
    )
    fsdp_devices: Annotated[int, Field(ge=0, le=8192), NOT_A_FLAG] = field(
        1,
        title="FSDP group size",
        description="Devices that share one copy of weights and optimiser. 1 is data-parallel; 0 is all devices.",
        advanced=True,
    )
    accumulate: Annotated[int, Field(ge=1, le=1024), NOT_A_FLAG] = field(
        1, title="Accumulated passes", description="Splits each batch to save memory.", advanced=True
    )
    buffer_mb: Annotated[int, Field(ge=1, le=10_000_000), NOT_A_FLAG] = field(
        2048, title="Shuffle buffer, MB", description="Of decoded samples. Larger data is streamed.", advanced=True
    )
    resume_every: TrainingSteps = field(
        1000, title="Resume point every", description="The most steps that a crash can cost.", advanced=True
    )
    wandb_project: Line | None = field(
        None, title="W&B project", description="Mirrors metrics there, with the worker's own W&B login.", advanced=True
    )
    bfloat16: bool = field(False, title="Compute in bfloat16", advanced=True)
    mix: Weights = field(
        {},
        title="Mix in other datasets",
        description="Each gets its weight's share of the samples. The main dataset has weight 1, unless listed here.",
        choices="dataset",
        advanced=True,
    )

    @property
    def weights(self) -> dict[str, float]:
        """By dataset, the main one first."""
        return {self.dataset: 1.0, **self.mix}


def checkpoint_names(params: TrainParams) -> dict[int, str]:
    return names_by_step(str(params.name), params.steps or 0, params.save_every)


def names_by_step(name: str, steps: int, every: int | None) -> dict[int, str]:
    """The last checkpoint has the plain name."""
    earlier = range(every, steps, every) if every else range(0)
    if len(earlier) >= MAX_CHECKPOINTS_PER_RUN:
        raise BadParameters({"save_every": f"A run saves at most {MAX_CHECKPOINTS_PER_RUN} checkpoints."})
    return {**{step: f"{name}{STEP_MARK}{step}" for step in earlier}, steps: name}


def plan(params: TrainParams) -> Plan:
    needs = [
        outputs.find(Output.DATASET, name, field="dataset" if name == params.dataset else "mix")
        for name in params.weights
    ]
    if params.init_from:
        needs.append(outputs.find(Output.CHECKPOINT, params.init_from, field="init_from"))
        params = _with_the_model_of(needs[-1], params)
    try:
        backend, preset = find_preset(params.preset)
    except UnknownName as error:
        raise BadParameters({"preset": str(error)}) from error
    _check_that_the_back_end_can(params, backend, preset)
    batch_size = params.batch_size or preset.batch_size
    # A worker checks again, with the devices that it really has.
    if problem := Layout(params.hosts, 1, 1, batch_size, params.accumulate).batch_problem():
        raise BadParameters({"batch_size": problem})
    _check_that_the_data_fit(params)
    params = params.model_copy(
        update={
            "name": params.name or outputs.unused_name(Output.CHECKPOINT, f"{params.preset}-{params.dataset}"),
            "steps": params.steps or preset.steps,
            "batch_size": batch_size,
            "learning_rate": params.learning_rate or preset.learning_rate,
        }
    )
    names = checkpoint_names(params).values()
    return Plan(
        title=f"Train {params.name}",
        params=params,
        items=rank_items(params.hosts),
        needs=needs,
        makes=[(Output.CHECKPOINT, name) for name in reversed(names)],
        fields={"hosts": params.hosts},
        followers=[("evaluate", validation_params(params.model_dump(), name)) for name in names if params.validate_on],
    )


def rank_items(hosts: int) -> dict[str, dict[str, Any]]:
    return {f"rank {rank}" if hosts > 1 else "train": {"rank": rank} for rank in range(hosts)}


def _check_that_the_back_end_can(params: TrainParams, backend: BackendEntry, preset: Preset) -> None:
    for name in ("hosts", "fsdp_devices"):
        if getattr(params, name) != 1 and not backend.distributed:
            raise BadParameters({name: f"The preset '{params.preset}' trains on one device."})
    if params.state_encoding and not hasattr(preset.config, "state_encoding"):
        raise BadParameters({"state_encoding": f"The preset '{params.preset}' has only one."})


def _with_the_model_of(parent: Output, params: TrainParams) -> TrainParams:
    known = Checkpoint.objects.filter(name=parent.name).first()
    if parent.run and parent.run.kind == "correct":
        raise BadParameters({"init_from": f"{parent.name} is a correction head. Fine-tune its base."})
    if playing.chunk_settings(parent).get("backend") == Checkpoint.CONTROLLER:
        raise BadParameters({"init_from": f"{parent.name} is a controller. Reinforce it, or train a new one."})
    if not known and (start := playing.reinforced_from(parent)):
        return _with_the_model_of(start, params)
    if (known and not known.is_ours) or (parent.run and "recipe" in parent.run.params):
        raise BadParameters({"init_from": f"{parent.name} is another tool's model. Train it with that tool's recipe."})
    trained = known.info["lineage"].get("params") if known else parent.run and parent.run.params
    theirs = {name: trained.get(name) for name in ("preset", "state_encoding")} if trained else {}
    for name, value in theirs.items():
        if getattr(params, name) not in (value, TrainParams.model_fields[name].default):
            raise BadParameters({name: f"A fine-tuning keeps the model of {parent.name}. Leave this out."})
    return params.model_copy(update=theirs)


def _check_that_the_data_fit(params: TrainParams) -> None:
    """As far as the records allow: a dataset may still be on its way."""
    found = Dataset.objects.in_bulk(list(params.weights), field_name="name")
    specs = {name: Specs.model_validate(found[name].specs) for name in params.weights if name in found}
    if specs and (problem := mixing_problem(specs)):
        raise BadParameters({"mix": problem})
    if parent := Checkpoint.objects.filter(name=params.init_from or "").first():
        for name, each in specs.items():
            if problem := fine_tuning_problem(Specs.model_validate(parent.info["specs"]), name, each):
                raise BadParameters({"init_from": problem})


def validation_params(params: Mapping[str, Any], checkpoint: str) -> dict[str, Any]:
    """Of the evaluation that follows a checkpoint. Empty if none is wanted."""
    if not params["validate_on"]:
        return {}
    try:
        benchmark = benchmarks.find(params["validate_on"])
    except BadParameters as error:
        raise BadParameters({"validate_on": error.errors["benchmark"]}) from error
    return {
        "policy": checkpoint,
        "benchmark": benchmark.name,
        "split": "validation",
        "episodes": params["validation_episodes"],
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
    variants={"recipe": "jobs.kinds.recipe_train:kind", "vlm": "jobs.kinds.controller_train:kind"},
)
