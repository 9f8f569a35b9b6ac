"""The JSON that the API and `rollyard launch` return."""

from datetime import datetime
from typing import Annotated, Any, Literal

from django.urls import reverse
from ninja import Field, Schema
from pydantic import AfterValidator, BeforeValidator

from jobs.catalog.devices import Devices, devices_of
from jobs.models import Checkpoint, Episode, Run
from jobs.results import episode_results
from jobs.results.cached_boards import CachedRow
from simulators.perturbations.condition import Condition
from simulators.perturbations.factor import BadCondition
from webapp.templatetags.display import queued_for

_NULL_IF_EMPTY = BeforeValidator(lambda text: text or None)  # the database has "" where the API has null
_Optional = Annotated[str | None, _NULL_IF_EMPTY]
_AsText = Annotated[str, BeforeValidator(str)]
_RECORDING_KEY = Field(description="Unlike an id, no other recording ever has it, so a cache can go by it.")


def _as_stored(condition: str) -> str:
    """A filter may spell a condition as a launch may. What is no condition here may be one of a pushed run."""
    try:
        return str(Condition.parse(condition))
    except BadCondition:
        return condition


ConditionFilter = Annotated[str, AfterValidator(_as_stored)]


class Problem(Schema):
    detail: str
    errors: dict[str, str] = Field(default_factory=dict, description="For each invalid field, what is wrong with it.")


class WorkerOut(Schema):
    name: str
    slots: int
    run_ids: list[int]
    gpus: list[dict[str, Any]]
    memory_bytes: int
    renderer: str
    offers: list[_AsText] = Field(validation_alias="capabilities")
    draining: bool


class DevicesOut(Schema):
    name: str
    gpus: int = Field(description="How many GPUs of this name worked on the run. It is 0 for a processor.")
    workers: list[str]
    renderer: str
    peak_megabytes: int | None
    utilisation: float | None = Field(description="The mean, from 0 to 1.")


class RunOut(Schema):
    id: int
    kind: str
    title: str
    status: Literal["queued", "running", "succeeded", "failed", "cancelled"]
    params: dict[str, Any]
    result: dict[str, Any]
    error: Annotated[str | None, _NULL_IF_EMPTY]
    warnings: list[str]
    tags: list[str]
    notes: str
    progress: float
    seconds_remaining: float | None
    waiting_for: list[_AsText]
    queued_for: str | None = Field(description="What a queued run is waiting for, apart from `waiting_for`.")
    priority: str = Field(validation_alias="priority_name")
    group_id: int | None
    devices: list[DevicesOut]
    renderers: list[str]
    fingerprint: dict[str, Any]
    repeatable: bool
    preflight: list[dict[str, Any]]
    waived: list[str] = Field(description="The preflight checks that found a mismatch, and were waived.")
    out_of_bounds: float | None = Field(description="The share of its actions that lay far outside the action space.")
    superseded: bool
    reported_by: Annotated[str | None, _NULL_IF_EMPTY] = Field(description="Who pushed it here from another home.")
    created_at: datetime
    started_at: datetime | None
    finished_at: datetime | None
    download_url: str

    @staticmethod
    def resolve_out_of_bounds(run: Run) -> float | None:
        """The list route computes this for all its runs in one query."""
        if hasattr(run, "out_of_bounds_share"):
            return run.out_of_bounds_share
        return episode_results.out_of_bounds(run.pk).first()

    @staticmethod
    def resolve_tags(run: Run) -> list[str]:
        return sorted(tag.name for tag in run.tags.all())

    @staticmethod
    def resolve_devices(run: Run) -> list[Devices]:
        return devices_of(run)

    @staticmethod
    def resolve_queued_for(run: Run, context: dict[str, Any] | None) -> str | None:
        return queued_for(context or {}, run) or None

    @staticmethod
    def resolve_download_url(run: Run) -> str:
        return reverse("run_download", args=[run.pk])


class LogLineOut(Schema):
    id: int
    created_at: datetime
    text: str


class MetricPointOut(Schema):
    name: str
    step: int
    value: float


class EpisodeOut(Schema):
    id: int
    run_id: int
    task: str
    split: str
    seed: int | None
    index: int
    outcome: Annotated[Literal["success", "failure", "error"] | None, _NULL_IF_EMPTY]
    score: float | None
    stage: _Optional = Field(description="The furthest stage that it reached. Null if its task reports none.")
    stages: list[str] = Field(description="Those of its task, in order.")
    cause: _Optional = Field(description="Why it failed, such as dropped.")
    cause_step: int | None
    perturb: _Optional = Field(description="Its condition, such as light:0.5.")
    label: _Optional = Field(description="What a person has called its failure.")
    labelled_by: _Optional
    steps: int
    out_of_bounds: int = Field(description="The number of steps whose action lay far outside the action space.")
    start_hash: str
    solved_at_reset: bool
    error: Annotated[str | None, _NULL_IF_EMPTY]
    video_url: str | None
    download_url: str

    @staticmethod
    def resolve_video_url(episode: Episode) -> str | None:
        return reverse("episode_video", args=[episode.pk, episode.cameras[0]]) if episode.cameras else None

    @staticmethod
    def resolve_download_url(episode: Episode) -> str:
        return reverse("episode_download", args=[episode.pk])


class DatasetOut(Schema):
    id: int
    name: str
    run_id: int | None
    episodes: int = Field(validation_alias="episode_count")
    frames: int = Field(validation_alias="step_count")
    tasks: dict[str, int] = Field(validation_alias="task_counts")
    specs: dict[str, Any]
    created_at: datetime


class RecordingOut(Schema):
    id: int = Field(description="The episode's.")
    recording_key: str = _RECORDING_KEY


class DatasetRecordingsOut(Schema):
    id: int
    name: str
    specs: dict[str, Any]
    recordings: list[RecordingOut]


class CheckpointOut(Schema):
    id: int
    name: str
    run_id: int | None
    dataset: _AsText | None
    step: int
    validation_loss: float | None
    base_id: int | None = Field(description="The checkpoint that it corrects, if it is a residual head.")
    has_weights: bool = Field(description="Whether its download holds weights that Rollyard can load.")
    created_at: datetime
    download_url: str

    @staticmethod
    def resolve_base_id(checkpoint: Checkpoint) -> int | None:
        return checkpoint.parent_id if checkpoint.parent_id and checkpoint.needs_parent else None

    @staticmethod
    def resolve_has_weights(checkpoint: Checkpoint) -> bool:
        return bool(checkpoint.path) and checkpoint.loadable

    @staticmethod
    def resolve_download_url(checkpoint: Checkpoint) -> str:
        return reverse("checkpoint_download", args=[checkpoint.pk])


class BenchmarkOut(Schema):
    id: int
    name: str
    description: str
    simulator: str
    config: dict[str, Any]
    tasks: list[str]
    prompts: dict[str, str] = Field(description="By task, where they replace the simulator's.")
    max_steps: int | None
    success_rule: str
    metric: str


class RowOut(Schema):
    policy: str
    execution: dict[str, Any]
    rank: int | None = Field(description="Null unless the row is scored on its group's set of episodes.")
    last_rank: int | None = Field(description="The last rank of its tie. Pages show rank 1, last_rank 3 as 1–3.")
    set: str | None = Field(description="The set of episodes that it is scored on, or null for all its own.")
    lacking: int = Field(description="How many of its group's episodes it lacks.")
    disagreements: list[str] = Field(description="Why other runs of its policy are not pooled with it.")
    variation: str = Field(description="How its pooled runs differ on the episodes that they share, if they do.")
    supersedes: list[int]
    episodes_trained_on: int = Field(description="How many of the episodes that it counts are in its training data.")
    waived: list[str]
    reported_by: list[str] = Field(description="Who pushed some of its runs here from other homes.")
    out_of_bounds: float
    partial: bool
    privileged: bool
    repeatable: bool
    runs: list[int]
    episodes: int
    own_count: int = Field(description="How many episodes it has, including those outside the set.")
    own_value: float | None = Field(description="The benchmark's metric over all its episodes.")
    successes: int
    errors: int
    value: float | None = Field(description="The benchmark's metric: success rate, mean score or mean return.")
    interval: tuple[float, float] | None = Field(description="The 95% confidence interval of `value`.")
    tasks: dict[str, float | None]
    steps_to_success: float | None
    action_change: float | None = Field(description="Action smoothness: the mean change between actions.")
    inference_ms: float | None

    @classmethod
    def fields_of(cls, row: CachedRow) -> dict[str, Any]:
        own = {
            "execution": row.run.execution,
            "privileged": row.run.privileged,
            "set": row.set_name or None,
            "lacking": row.lacking_count,
            "runs": row.run_ids,
            "episodes": row.episode_count,
            "tasks": {task: value for task, (value, _, _) in row.task_figures.items()},
        }
        return {name: own[name] if name in own else getattr(row, name) for name in cls.model_fields}


class SetOut(Schema):
    set: str
    episodes: int
    rows: int = Field(description="How many rows have every episode of this set.")


class BoardOut(Schema):
    fingerprint: dict[str, Any]
    differences: list[str] = Field(description="How its rules differ from the benchmark's, and from the first group's.")
    earlier_code: bool = Field(description="Its environment has since been served with other code.")
    episodes: int = Field(description="How many episodes every ranked row is scored on.")
    set: str | None = Field(description="The name of that set of episodes, such as 0:0-19.")
    sets: list[SetOut] = Field(description="Sets that the parameter `set` can choose, the default first.")
    rows: list[RowOut]


class LeaderboardOut(Schema):
    benchmark: str
    metric: str
    groups: list[BoardOut]


class ComparisonOut(Schema):
    pairs: int = Field(description="How many episodes both runs have, from the same initial states.")
    only_a: int = Field(description="On how many episodes A did better, not counting those where B had an error.")
    only_b: int
    errors_a: int
    errors_b: int
    difference: float | None
    interval: tuple[float, float] | None
    p_value: float
    verdict: str
    fresh_scenes: int | None = Field(description="If not significant: how many new episodes a replication needs.")
    set: str | None = Field(description="The name of the set of episodes that are compared.")
    differences: list[str] = Field(description="How the rules of both runs differ from the benchmark's.")
    waived_a: list[str]
    waived_b: list[str]
    reported_by_a: list[str]
    reported_by_b: list[str]
