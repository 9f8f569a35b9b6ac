"""`evaluate`: plays a policy on a benchmark's held-out scenes."""

from typing import Annotated, Any, Literal

from pydantic import Field

from jobs import benchmarks
from jobs.errors import BadParameters, RunFailed
from jobs.kinds import playing, rollouts
from jobs.kinds.registry import Plan, RunKind
from jobs.models import Run
from jobs.params import NOT_A_FLAG, ZERO, EpisodeCount, NewName, field, is_url
from policies.chunking import RECEDING
from policies.registry import backends
from policies.serving.batching import MOST_AT_ONCE, NOT_BATCHABLE

MEASURED = "measured"


class EvaluateParams(rollouts.RolloutParams):
    episodes: EpisodeCount = field(20, title="Episodes per task")
    split: Literal["test", "validation"] = field(
        "test",
        title="Split",
        description="Leaderboards use test scenes. Choose between checkpoints on validation scenes.",
        advanced=True,
    )
    delay: Annotated[int, Field(ge=0, le=1000), NOT_A_FLAG] | Literal["measured"] = field(
        0,
        title="Inference delay",
        description=f"Simulated steps until a new chunk takes over. Or '{MEASURED}', from the policy's latency.",
        advanced=True,
    )
    label: NewName | None = field(
        None,
        title="Server label",
        description="Names the model behind a ws:// address. Runs with one label share a leaderboard row.",
        advanced=True,
    )
    frame_stride: rollouts.Stride | None = field(
        None,
        title="Frame stride",
        description="Also render every so many steps. Leave empty to record just what the policy sees.",
        advanced=True,
    )
    batch: Annotated[int, Field(ge=1, le=MOST_AT_ONCE), NOT_A_FLAG] | None = field(
        None,
        title="Batch inference",
        description="The most of a worker's slots to plan for at once. Quicker on a GPU, but not exactly repeatable.",
        advanced=True,
    )
    rematch: bool = field(
        False,
        title="Keep off the leaderboard, as a rematch",
        description="For scenes that are played because a comparison stayed open. They are judged on their own.",
        advanced=True,
    )


def plan(params: EvaluateParams) -> Plan:
    benchmark = benchmarks.find(params.benchmark)
    if params.label and not is_url(params.policy):
        raise BadParameters({"label": playing.ONLY_ADDRESSES})
    if params.delay == MEASURED and params.policy == ZERO:
        raise BadParameters({"delay": "'zero' plans nothing, so there is no latency to measure."})
    needs = rollouts.policy_needs(benchmark, params, 1 if isinstance(params.delay, str) else params.delay)
    if (params.batch or 1) > 1 and not (needs and playing.chunk_settings(needs[0]).get("backend") in backends.names()):
        raise BadParameters({"batch": NOT_BATCHABLE})
    policy = params.label or params.policy
    verb = "Rematch" if params.rematch else "Evaluate" if params.split == "test" else "Validate"
    return Plan(
        title=", ".join([f"{verb} {policy} on {benchmark.name}", *_manner(params)])[:400],
        params=params,
        needs=needs,
        items=rollouts.episode_items(benchmark, params.split, params),
        fields=rollouts.run_fields(benchmark, policy, params.split) | playing.server_fields(playing.server_of(params)),
    )


def _manner(params: EvaluateParams) -> list[str]:
    """What tells the runs of a delay sweep apart."""
    mode = [params.mode.replace("_", " ")] * (params.mode != RECEDING)
    return mode + [f"{name} {value}" for name in ("execute", "delay", "batch") if (value := getattr(params, name))]


def finish(run: Run) -> dict[str, Any]:
    counts = rollouts.tally(run)
    if counts["errors"] == counts["episodes"]:
        raise RunFailed(rollouts.only_errors(run), counts)
    return counts


KIND = RunKind(
    title="Evaluate",
    description="Play a policy on held-out scenes, record every episode, and put it on the leaderboard.",
    params=EvaluateParams,
    plan=plan,
    executor="jobs.executors.rollouts:EvaluateExecutor",
    finish=finish,
    retries_errors=True,
    variants={"recipe": "jobs.kinds.recipe_evaluate:kind", "results": "jobs.kinds.past_results:kind"},
)
