"""The parameters and the plan of an evaluation in one of Rollyard's simulators."""

from dataclasses import replace
from typing import Annotated, Literal

from pydantic import Field

from jobs.catalog import benchmarks
from jobs.errors import BadParameters
from jobs.kind import Plan
from jobs.kinds.common import rollouts
from jobs.kinds.evaluate.base import ServerLabel, row_name
from jobs.params import NOT_A_FLAG, EpisodeCount, field
from jobs.serving.source import resolve
from policies.chunking import RECEDING
from policies.serving.batching import MOST_AT_ONCE, NOT_BATCHABLE
from simulators.perturbations.condition import ConditionText

MEASURED = "measured"


class EvaluateParams(rollouts.RolloutParams):
    episodes: EpisodeCount = field(20, title="Episodes per task")
    split: Literal["test", "validation"] = field(
        "test",
        title="Split",
        description="Leaderboards use test episodes. Choose between checkpoints on validation episodes.",
        advanced=True,
    )
    delay: Annotated[int, Field(ge=0, le=1000), NOT_A_FLAG] | Literal["measured"] = field(
        0,
        title="Inference delay",
        description=f"Simulated steps until a new chunk takes over. Or '{MEASURED}', from the policy's latency.",
        advanced=True,
    )
    perturb: ConditionText | None = field(
        None,
        title="Perturbation",
        description="Factors with their levels, such as light:0.5,prompt:swap. The result is on no leaderboard.",
        advanced=True,
    )
    label: ServerLabel = None
    frame_stride: rollouts.Stride | None = field(
        None,
        title="Frame stride",
        description="Also render every so many steps. Leave empty to record just what the policy sees.",
        advanced=True,
    )
    batch: Annotated[int, Field(ge=1, le=MOST_AT_ONCE), NOT_A_FLAG] | None = field(
        None,
        title="Batch inference",
        description="How many of a worker's slots share one batch. Quicker on a GPU, but not exactly repeatable.",
        advanced=True,
    )
    rematch: bool = field(
        False,
        title="Keep off the leaderboard, as a replication",
        description="For new episodes after a comparison that was not significant. They are judged on their own.",
        advanced=True,
    )


def plan_evaluation(params: EvaluateParams) -> Plan:
    benchmark, name = benchmarks.find(params.benchmark), row_name(params.policy, params.label)
    source, measured = resolve(params.policy), isinstance(params.delay, str)
    if measured and not source.capabilities.chunked:
        raise BadParameters({"delay": f"{source.why_no_chunks} There is no latency to measure."})
    if (params.batch or 1) > 1 and not source.capabilities.batchable:
        raise BadParameters({"batch": NOT_BATCHABLE})
    verb = "Replicate" if params.rematch else "Evaluate" if params.split == "test" else "Validate"
    # These tell the runs of a delay sweep apart.
    settings = [] if params.mode == RECEDING else [params.mode.replace("_", " ")]
    settings += [f"{each} {value}" for each in ("execute", "delay", "batch") if (value := getattr(params, each))]
    title = ", ".join([f"{verb} {name} on {benchmark.name}", *settings])
    plan = rollouts.plan(title, benchmark, params.split, source, params, 1 if measured else int(params.delay))
    return rollouts.perturbed(replace(plan, fields={**plan.fields, "policy": name}), benchmark, params.perturb)
