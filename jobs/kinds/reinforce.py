"""`reinforce`: fine-tunes a checkpoint on its own rollouts, by GRPO."""

from typing import Annotated, Any, Literal

from pydantic import Field

from episodes.keys import EpisodeKey
from jobs import benchmarks, outputs
from jobs.errors import BadParameters
from jobs.kinds import playing, rollouts, train
from jobs.kinds.registry import Plan, RunKind
from jobs.models import Benchmark, Checkpoint, Output, Run
from jobs.params import (
    EXPERT,
    NOT_A_FLAG,
    ZERO,
    BatchSize,
    FeatureServers,
    LearningRate,
    Line,
    NewName,
    Params,
    PolicyName,
    Seed,
    StepLimit,
    field,
    is_url,
)
from policies.registry import backends

Count = Annotated[int, Field(ge=1, le=10_000), NOT_A_FLAG]
CountOrNone = Annotated[int, Field(ge=0, le=10_000), NOT_A_FLAG]

_FIRST_SCENE = 10_000  # beyond any that `collect` plays: a policy has learnt those by heart
_FOR_CHUNKS = {"kl": 0.0, "noise": 0.2}
_FOR_CONTROLLERS = {"learning_rate": 1e-4, "kl": 0.02}


class ReinforceParams(Params):
    policy: PolicyName = field(
        title="Starting policy", description="It must succeed sometimes, and fail sometimes.", choices="checkpoint"
    )
    benchmark: Line = field(title="Benchmark", description="Its train scenes are played.", choices="benchmark")
    iterations: Count = field(20, title="Iterations", description="Each plays its groups, and then updates the policy.")
    name: NewName | None = field(None, title="Checkpoint name", description="Leave empty to have one chosen.")
    max_steps: StepLimit | None = field(
        None,
        title="Step limit while exploring",
        description="About 1.5 times a success's length saves most of the time. Evaluations keep the benchmark's own.",
    )
    save_every: Count | None = field(
        None,
        title="Save every",
        description="Iterations between checkpoints, named like name@10. Empty saves the last.",
    )
    validation_episodes: CountOrNone = field(
        20,
        title="Validation episodes per task",
        description="The start and each checkpoint are evaluated on validation scenes. 0 leaves that out.",
    )
    groups: Count = field(16, title="Groups per iteration", description="Each has one start.", advanced=True)
    group_size: Annotated[int, Field(ge=2, le=256), NOT_A_FLAG] = field(8, title="Episodes per group", advanced=True)
    reward: Literal["success", "score", "simulator"] | None = field(
        None, title="Reward", description="Empty is what the benchmark ranks by.", advanced=True
    )
    discount: Annotated[float, Field(gt=0, le=1), NOT_A_FLAG] = field(
        1, title="Discount", description="Per executed step. Below 1, a faster success is a better one.", advanced=True
    )
    noise: Annotated[float, Field(ge=0.001, le=2), NOT_A_FLAG] | None = field(
        None,
        title="Exploration noise",
        description=f"Deviation on normalised actions. Empty means {_FOR_CHUNKS['noise']}.",
        advanced=True,
    )
    learning_rate: LearningRate | None = field(
        None,
        title="Learning rate",
        description=f"Empty means its back end's own, or {_FOR_CONTROLLERS['learning_rate']:g} for a controller.",
        advanced=True,
    )
    kl: Annotated[float, Field(ge=0, le=100), NOT_A_FLAG] | None = field(
        None,
        title="KL penalty",
        description=f"Holds it near the starting policy. Empty means 0, or {_FOR_CONTROLLERS['kl']} for a controller.",
        advanced=True,
    )
    clip: Annotated[float, Field(gt=0, lt=1), NOT_A_FLAG] = field(0.2, title="Clip range", advanced=True)
    epochs: Annotated[int, Field(ge=1, le=100), NOT_A_FLAG] = field(2, title="Epochs per update", advanced=True)
    batch_size: BatchSize = field(256, title="Transitions per minibatch", advanced=True)
    keep_groups: CountOrNone = field(
        1,
        title="Groups kept per iteration",
        description="The other recordings are deleted once they have been learnt from.",
        advanced=True,
    )
    lora_rank: Annotated[int, Field(ge=1, le=256), NOT_A_FLAG] | None = field(
        None,
        title="LoRA rank",
        description="Also trains an adapter on a controller's vision-language model.",
        advanced=True,
    )
    feature_servers: FeatureServers = playing.feature_servers_field()
    seed: Seed = field(0, title="Seed", advanced=True)


def checkpoint_names(params: ReinforceParams) -> dict[int, str]:
    return train.names_by_step(str(params.name), params.iterations, params.save_every)


def update_key(iteration: int) -> str:
    return f"update {iteration}"


def plan(params: ReinforceParams) -> Plan:
    benchmark = benchmarks.find(params.benchmark)
    rollouts.check_scenes(benchmark, "train")
    rollouts.check_total("iterations", params.iterations * params.groups * params.group_size)
    if params.policy in (EXPERT, ZERO) or is_url(params.policy):
        raise BadParameters({"policy": f"'{params.policy}' has no weights that Rollyard could change."})
    start = outputs.find(Output.CHECKPOINT, params.policy, field="policy")
    defaults = _defaults(params, playing.chunk_settings(start))
    defaults |= {"reward": benchmark.metric, "name": outputs.unused_name(Output.CHECKPOINT, f"{params.policy}-grpo")}
    params = params.model_copy(
        update={name: value for name, value in defaults.items() if getattr(params, name) is None}
    )
    names = list(checkpoint_names(params).values())
    validation = {"benchmark": benchmark.name, "split": "validation", "episodes": params.validation_episodes}
    validation |= params.model_dump(include={"feature_servers"})
    items, stages = _items(params, benchmark.tasks)
    return Plan(
        title=f"Reinforce {params.policy} as {params.name}",
        params=params,
        items=items,
        stages=stages,
        needs=[start],
        makes=[(Output.CHECKPOINT, name) for name in reversed(names)],
        fields=rollouts.run_fields(benchmark, str(params.name), "train"),
        followers=[
            ("evaluate", validation | {"policy": name})
            for name in (params.policy, *names)
            if params.validation_episodes
        ],
    )


def _defaults(params: ReinforceParams, known: dict[str, Any]) -> dict[str, Any]:
    if known.get("backend") == Checkpoint.CONTROLLER:
        if params.noise:
            raise BadParameters({"noise": "A controller explores by sampling its heads, and takes no noise."})
        if params.feature_servers and (params.lora_rank or known.get("adapter")):
            raise BadParameters({"feature_servers": "An adapter changes as it learns, so each worker runs the model."})
        return dict(_FOR_CONTROLLERS)
    for name in ("lora_rank", "feature_servers"):
        if getattr(params, name):
            raise BadParameters({name: playing.ONLY_CONTROLLERS})
    entry = backends.load_all()[0].get(known.get("backend", ""))
    if known.get("corrected") or entry is None or entry.tuner is None:
        able = ", ".join(name for name, each in backends.load_all()[0].items() if each.tuner)
        cause = "offers neither log-probabilities nor gradients"
        raise BadParameters({"policy": f"{params.policy} {cause}. Controllers do, and these back ends: {able}."})
    return _FOR_CHUNKS | {"learning_rate": entry.tuning_rate}


def _items(params: ReinforceParams, tasks: list[str]) -> tuple[dict[str, dict[str, Any]], dict[str, int]]:
    """An iteration has two stages: its episodes, and then its update. No start is played in two groups."""
    items: dict[str, dict[str, Any]] = {}
    stages = {}
    for iteration in range(1, params.iterations + 1):
        numbers = range((iteration - 1) * params.groups, iteration * params.groups)
        for task, index in sorted(
            (tasks[number % len(tasks)], _FIRST_SCENE + number // len(tasks)) for number in numbers
        ):
            for sample in range(params.group_size):
                key = EpisodeKey(task=task, split="train", seed=params.seed, index=index, sample=sample)
                items[name := f"{task}/{index}/{sample}"] = {"iteration": iteration, "key": key.model_dump()}
                stages[name] = 2 * iteration - 2
        items[update_key(iteration)], stages[update_key(iteration)] = {"iteration": iteration}, 2 * iteration - 1
    return items, stages


def finish(run: Run) -> dict[str, Any]:
    metric = Benchmark.objects.get(runs=run).metric
    values = run.metrics.filter(name=metric).order_by("step").values_list("value", flat=True)
    return {
        "checkpoint": run.params["name"],
        "iterations": run.params["iterations"],
        "metric": metric,  # while exploring, in the first and the last iteration
        "first": values.first(),
        "last": values.last(),
        **{
            name: round(sum(run.metrics.filter(name=name).values_list("value", flat=True)))
            for name in ("useful_groups", "dropped_groups", "errors")
        },
    }


KIND = RunKind(
    title="Reinforce",
    description="Improve a checkpoint on its own rollouts, by GRPO: of several tries from one start, favour the best.",
    params=ReinforceParams,
    plan=plan,
    executor="jobs.executors.reinforce:ReinforceExecutor",
    finish=finish,
)
