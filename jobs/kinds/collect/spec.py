"""`collect`: rolls a policy out on the train split, and keeps the episodes as a dataset."""

from dataclasses import replace
from typing import Annotated, Any

from pydantic import Field

from jobs.catalog import benchmarks, outputs
from jobs.catalog.datasets import dataset_of_run
from jobs.errors import RunFailed
from jobs.kind import Plan, RunKind
from jobs.kinds.common import rollouts
from jobs.models import Output, Run
from jobs.params import EXPERT, NAME_IS_OPTIONAL, NOT_A_FLAG, EpisodeCount, NewName, PolicyName, field
from jobs.serving.options import POLICY_HELP
from jobs.serving.source import resolve
from simulators.perturbations.condition import ConditionText


class CollectParams(rollouts.RolloutParams):
    policy: PolicyName = field(EXPERT, title="Policy", description=POLICY_HELP, choices="policy")
    episodes: EpisodeCount = field(50, title="Episodes per task")
    name: NewName | None = field(None, title="Dataset name", description=NAME_IS_OPTIONAL)
    noise: Annotated[float, Field(ge=0, le=2), NOT_A_FLAG] = field(
        0.15,
        title="Action noise",
        description="Its std, as a fraction of half the action range. Labels stay clean, so the data teach recovery.",
        advanced=True,
    )
    frame_stride: rollouts.Stride = field(
        4, title="Frame stride", description="Steps between frames. Training uses the steps with frames.", advanced=True
    )
    perturb: ConditionText | None = field(
        None,
        title="Perturbation",
        description="Factors with levels or ranges, such as light:0.4..1,camera:0..8. Each episode draws its own.",
        advanced=True,
    )
    successes_only: bool = field(False, title="Keep successful episodes only", advanced=True)


class Collect(RunKind[CollectParams]):
    title = "Collect"
    description = "Record demonstrations in a simulator, and keep them as a dataset."
    params = CollectParams
    executor = "jobs.kinds.collect.executor:CollectExecutor"
    retries_errors = makes_dataset = True

    def plan(self, params: CollectParams) -> Plan:
        benchmark = benchmarks.find(params.benchmark)
        name = params.name or outputs.unused_name(Output.DATASET, f"{benchmark.name} {params.policy}")
        params = params.model_copy(update={"name": name})
        plan = rollouts.plan(f"Collect {name}", benchmark, "train", resolve(params.policy), params)
        return rollouts.perturbed(replace(plan, makes=[(Output.DATASET, name)]), benchmark, params.perturb, ranges=True)

    def finish(self, run: Run) -> dict[str, Any]:
        counts = rollouts.tally(run.episodes.all())
        if counts["errors"] == counts["episodes"]:
            raise RunFailed(rollouts.only_errors(run))
        outcomes = ["success"] if run.parameters.successes_only else ["success", "failure"]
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
