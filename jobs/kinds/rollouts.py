"""What the kinds that roll out have in common."""

from typing import Annotated, Any, Literal

from django.db.models import Count, Q, Sum
from pydantic import Field

from episodes.keys import EpisodeKey, Split
from jobs import installations, outputs
from jobs.errors import BadParameters, within
from jobs.models import Benchmark, Checkpoint, Output, Run
from jobs.params import (
    EXPERT,
    NOT_A_FLAG,
    ZERO,
    ChunkSteps,
    Line,
    Params,
    PolicyName,
    Seed,
    StepLimit,
    field,
    is_url,
    validate,
)
from policies.chunking import schedule_problem
from policies.registry import presets
from simulators.registry import SimulatorEntry, simulators

MAX_EPISODES_PER_RUN = 100_000
POLICY_HELP = "expert, zero, a checkpoint's name, or the ws:// address of a server in the OpenPI protocol."

Stride = Annotated[int, Field(ge=1, le=100_000), NOT_A_FLAG]


class RolloutParams(Params):
    benchmark: Line = field(title="Benchmark", description="A suite, or one task.", choices="benchmark")
    policy: PolicyName = field(title="Policy", description=POLICY_HELP, choices="policy")
    episodes: int
    seed: Seed = field(0, title="Seed", description="The same seed gives every policy the same scenes.", advanced=True)
    max_steps: StepLimit | None = field(
        None, title="Step limit", description="Leave empty for the benchmark's own.", advanced=True
    )
    execute: ChunkSteps | None = field(
        None,
        title="Actions executed per chunk",
        description="Leave empty for the checkpoint's own, or all of a foreign server's chunk.",
        advanced=True,
    )
    timeout: Annotated[float, Field(gt=0, le=3600), NOT_A_FLAG] = field(
        120, title="Reply deadline", description="Seconds that the policy may take for one reply.", advanced=True
    )
    simulator_timeout: Annotated[float, Field(gt=0, le=86_400), NOT_A_FLAG] = field(
        300,
        title="Simulator deadline",
        description="Seconds for one reply. After that the simulator is killed, and the episode tried again.",
        advanced=True,
    )
    episode_timeout: Annotated[float, Field(gt=0, le=604_800), NOT_A_FLAG] | None = field(
        None,
        title="Episode deadline",
        description="Seconds on the clock, after which an episode is an error. Leave empty for none.",
        advanced=True,
    )
    protocol: Literal["openpi"] = field("openpi", title="Server protocol", advanced=True)
    layout: Literal["rollyard", "libero", "droid", "kinder", "kinder_wrist"] | None = field(
        None,
        title="Request keys",
        description="What a foreign server expects. The default is the benchmark's usual layout.",
        advanced=True,
    )


def episode_items(benchmark: Benchmark, split: Split, params: RolloutParams) -> dict[str, dict[str, Any]]:
    """Task by task, because building a task's scene costs more than an episode of it."""
    _check_scenes(benchmark, split, params)
    total = params.episodes * len(benchmark.tasks)
    if total > MAX_EPISODES_PER_RUN:
        raise BadParameters(
            {"episodes": f"That makes {total:,} episodes; a run takes at most {MAX_EPISODES_PER_RUN:,}."}
        )
    return {
        f"{task}/{index}": EpisodeKey(task=task, split=split, seed=params.seed, index=index).model_dump()
        for task in benchmark.tasks
        for index in range(params.episodes)
    }


def run_fields(benchmark: Benchmark, policy: str, split: Split) -> dict[str, Any]:
    return {"benchmark": benchmark, "policy": policy, "split": split, "serial": _simulator(benchmark).one_client}


def _simulator(benchmark: Benchmark) -> SimulatorEntry:
    if (entry := simulators.load_all()[0].get(benchmark.simulator)) is None:
        raise BadParameters({"benchmark": f"Its simulator, {benchmark.simulator}, is not installed or fails to load."})
    if not installations.is_usable(benchmark.simulator):
        advice = f"Install it on the Simulators page, or run: rollyard install {benchmark.simulator}"
        raise BadParameters({"benchmark": f"{entry.title} is not installed. {advice}"})
    return entry


def _check_scenes(benchmark: Benchmark, split: Split, params: RolloutParams) -> None:
    """Playing a published scene again under another name would count it twice."""
    if (entry := _simulator(benchmark)).scenes_of is None:
        return
    with within("benchmark"):
        scenes = entry.scenes_of(validate(entry.config, benchmark.config))
    only = f"{benchmark.name} has only its {scenes} published test scenes"
    if split != "test":
        raise BadParameters({"benchmark": f"{only}, and no {split} split."})
    if params.seed:
        raise BadParameters({"seed": f"{only}, so the seed must be 0."})
    if params.episodes > scenes:
        raise BadParameters({"episodes": f"{only}."})


def policy_needs(benchmark: Benchmark, params: RolloutParams, delay: int = 0) -> list[Output]:
    """Checks the policy as far as the records allow, and returns the checkpoint to wait for, if any."""
    simulator = _simulator(benchmark)
    if params.layout and not is_url(params.policy):
        raise BadParameters({"layout": "Only a ws:// policy takes a layout."})
    if params.policy == EXPERT:
        if not simulator.has_expert_for(benchmark.tasks):
            raise BadParameters({"policy": f"{benchmark.name} has no scripted expert."})
        if delay:
            raise BadParameters({"delay": "The expert plans no chunks, so it cannot be delayed."})
    if is_url(params.policy) and params.execute and params.execute < delay:
        raise BadParameters({"delay": f"The delay must be at most execute, which is {params.execute}."})
    if params.policy in (EXPERT, ZERO) or is_url(params.policy):
        return []
    output = outputs.find(Output.CHECKPOINT, params.policy, field="policy", also_known=(EXPERT, ZERO))
    chunks = _chunk_settings(output)
    if "horizon" in chunks and (
        problem := schedule_problem(chunks["horizon"], params.execute or chunks["execute"], delay)
    ):
        raise BadParameters({"delay" if delay else "execute": problem})
    return [output]


def _chunk_settings(output: Output) -> dict[str, Any]:
    """The checkpoint's, or its preset's while it is being trained."""
    if checkpoint := Checkpoint.objects.filter(name=output.name).first():
        return checkpoint.info
    found = presets().get(output.run.params.get("preset", "")) if output.run else None
    return found[1].config.model_dump() if found else {}


def tally(run: Run) -> dict[str, int]:
    return run.episodes.aggregate(
        episodes=Count("id"),
        successes=Count("id", filter=Q(outcome="success")),
        failures=Count("id", filter=Q(outcome="failure")),
        errors=Count("id", filter=Q(outcome="error")),
        solved_at_reset=Count("id", filter=Q(solved_at_reset=True)),
        steps=Sum("steps", default=0),
    )


def only_errors(run: Run) -> str:
    first = run.episodes.earliest("id")
    return f"Every episode ended in an error. The first: {first.error}"
