"""The parameters of `train`, of which a recipe's form borrows some."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import Field

from jobs.catalog import benchmarks, installations
from jobs.errors import BadParameters, renaming
from jobs.kinds.common.rollouts import WaivedChecks
from jobs.kinds.common.training import PRESETS_OWN, CheckpointName, TrainingSteps, names_by_step
from jobs.models import Requirement
from jobs.params import NOT_A_FLAG, BatchSize, EpisodeCount, LearningRate, Line, Params, RunSeed, Weights, field
from jobs.queue import requirements
from simulators.registry import simulators


class TrainParams(Params):
    dataset: Line = field(
        title="Dataset", description="One that is still being collected works too.", choices="dataset"
    )
    preset: Line = field("tiny", title="Preset", choices="preset")
    steps: TrainingSteps | None = field(None, title="Training steps", description=PRESETS_OWN)
    name: CheckpointName = None
    save_every: TrainingSteps | None = field(
        None, title="Save every", description="Steps between checkpoints, named like name@1000. Empty saves the last."
    )
    validate_on: Line | None = field(
        None,
        title="Validate on",
        description="Evaluates every saved checkpoint on this benchmark's validation episodes, on another worker.",
        choices="benchmark",
    )
    check_against: Line | None = field(
        None,
        title="Check against",
        description="The benchmark that you will evaluate on. If the data do not fit it, nothing is trained.",
        choices="benchmark",
    )
    ignore_mismatch: WaivedChecks = field(
        None,
        title="Checks to waive",
        description="For data that differ on purpose: names such as 'control rate', or true for all.",
        advanced=True,
    )
    validation_episodes: EpisodeCount = field(10, title="Validation episodes per task", advanced=True)
    seed: RunSeed = 0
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
        2048, title="Shuffle buffer, MB", description="Holds decoded samples. More data is streamed.", advanced=True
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
        """The sampling weight of each dataset, the main one first."""
        return {self.dataset: 1.0, **self.mix}


def checkpoint_names(params: TrainParams) -> dict[int, str]:
    return names_by_step(str(params.name), params.steps or 0, params.save_every)


def rank_items(hosts: int) -> dict[str, dict[str, Any]]:
    return {f"rank {rank}" if hosts > 1 else "train": {"rank": rank} for rank in range(hosts)}


def validation_params(params: Mapping[str, Any], checkpoint: str) -> dict[str, Any]:
    """The parameters of the evaluation that follows a checkpoint, or an empty dict if none is wanted."""
    if not params["validate_on"]:
        return {}
    with renaming({"benchmark": "validate_on"}):
        benchmark = benchmarks.find(params["validate_on"])
    chosen = {"episodes": params["validation_episodes"], "ignore_mismatch": params.get("ignore_mismatch")}
    return {"policy": checkpoint, "benchmark": benchmark.name, "split": "validation", **chosen}


def to_check_the_data(params: Mapping[str, Any]) -> list[Requirement]:
    """What a worker needs for `check_against`. Raises BadParameters."""
    if not params.get("check_against"):
        return []
    with renaming({"benchmark": "check_against"}):
        benchmark = benchmarks.find(params["check_against"])
    entry = simulators.loaded().get(benchmark.simulator)
    if entry is None or entry.tunnelled or entry.one_client:
        return []  # its recorded episodes stand in for it
    if not installations.is_usable(benchmark.simulator):
        advice = f"Install it on the Simulators page, or run: rollyard install {benchmark.simulator}"
        raise BadParameters({"check_against": f"{entry.title} is not installed. {advice}"})
    return requirements.of_simulators([benchmark.simulator])
