"""`collect`: rolls a policy out on the train split, and keeps the episodes as a dataset."""

from typing import Annotated, Any

from pydantic import Field

from jobs import benchmarks, outputs
from jobs.datasets import dataset_of_run
from jobs.errors import RunFailed
from jobs.kinds import playing, rollouts
from jobs.kinds.registry import Plan, RunKind
from jobs.models import Output, Run
from jobs.params import EXPERT, NOT_A_FLAG, EpisodeCount, NewName, PolicyName, field


class CollectParams(rollouts.RolloutParams):
    policy: PolicyName = field(EXPERT, title="Policy", description=playing.POLICY_HELP, choices="policy")
    episodes: EpisodeCount = field(50, title="Episodes per task")
    name: NewName | None = field(None, title="Dataset name", description="Leave empty to have one chosen.")
    noise: Annotated[float, Field(ge=0, le=2), NOT_A_FLAG] = field(
        0.15,
        title="Action noise",
        description="Deviation, as a fraction of half the action range. Labels stay clean, so the data teach recovery.",
        advanced=True,
    )
    frame_stride: rollouts.Stride = field(
        4, title="Frame stride", description="Steps between frames. Training uses the steps with frames.", advanced=True
    )
    successes_only: bool = field(False, title="Keep successful episodes only", advanced=True)


def plan(params: CollectParams) -> Plan:
    benchmark = benchmarks.find(params.benchmark)
    name = params.name or outputs.unused_name(Output.DATASET, f"{benchmark.name} {params.policy}")
    return Plan(
        title=f"Collect {name}",
        params=params.model_copy(update={"name": name}),
        needs=rollouts.policy_needs(benchmark, params),
        items=rollouts.episode_items(benchmark, "train", params),
        makes=[(Output.DATASET, name)],
        fields=rollouts.run_fields(benchmark, params.policy, "train")
        | playing.server_fields(playing.server_of(params)),
    )


def finish(run: Run) -> dict[str, Any]:
    counts = rollouts.tally(run)
    if counts["errors"] == counts["episodes"]:
        raise RunFailed(rollouts.only_errors(run))
    outcomes = ["success"] if run.params["successes_only"] else ["success", "failure"]
    episodes = list(run.episodes.filter(outcome__in=outcomes, steps__gt=0).order_by("item_id"))
    if not episodes:
        raise RunFailed(f"None of the {counts['episodes']} episodes can be kept: {counts['successes']} succeeded.")
    dataset = dataset_of_run(run, episodes)
    return {
        "dataset": dataset.name,
        "episodes": dataset.episode_count,
        "frames": dataset.step_count,
        "rendered_frames": sum(episode.frames for episode in episodes),
        "successes": counts["successes"],
        "errors": counts["errors"],
    }


KIND = RunKind(
    title="Collect",
    description="Record demonstrations in a simulator, and keep them as a dataset.",
    params=CollectParams,
    plan=plan,
    executor="jobs.executors.rollouts:CollectExecutor",
    finish=finish,
    retries_errors=True,
    makes_dataset=True,
)
