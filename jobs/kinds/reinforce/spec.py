"""`reinforce`: fine-tunes a checkpoint on its own rollouts, by GRPO."""

from typing import Annotated, Any, Literal

from django.db.models import Max, QuerySet
from pydantic import Field

from jobs.catalog import benchmarks, outputs
from jobs.errors import BadParameters
from jobs.kind import Curve, Plan
from jobs.kinds.common import rollouts
from jobs.kinds.common.training import CheckpointName, TrainingKind, names_by_step
from jobs.models import Benchmark, Output, Run
from jobs.params import NOT_A_FLAG, BatchSize, LearningRate, Line, Params, PolicyName, RunSeed, StepLimit, field
from jobs.queue import requirements
from jobs.serving import options
from jobs.serving.controller import RL_DEFAULTS
from jobs.serving.native import EXPLORATION_NOISE
from jobs.serving.source import resolve
from policies.registry import backends
from rollyard.keys import EpisodeKey

Count = Annotated[int, Field(ge=1, le=10_000), NOT_A_FLAG]
CountOrZero = Annotated[int, Field(ge=0, le=10_000), NOT_A_FLAG]

_FIRST_INDEX = 10_000  # beyond any that `collect` reaches, since a policy has learnt those by heart
_SAMPLES_SHOWN = 8


class ReinforceParams(Params):
    policy: PolicyName = field(
        title="Starting policy", description="It must succeed sometimes, and fail sometimes.", choices="checkpoint"
    )
    benchmark: Line = field(title="Benchmark", description="Episodes come from its train split.", choices="benchmark")
    iterations: Count = field(20, title="Iterations", description="Each rolls out its groups, then updates the policy.")
    name: CheckpointName = None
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
    validation_episodes: CountOrZero = field(
        20,
        title="Validation episodes per task",
        description="The start and each checkpoint are evaluated on validation episodes. 0 leaves that out.",
    )
    groups: Count = field(16, title="Groups per iteration", description="Each has one initial state.", advanced=True)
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
        description=f"Its std, on normalised actions. Empty means {EXPLORATION_NOISE}.",
        advanced=True,
    )
    learning_rate: LearningRate | None = field(
        None,
        title="Learning rate",
        description=f"Empty means its back end's own, or {RL_DEFAULTS['learning_rate']:g} for a controller.",
        advanced=True,
    )
    kl: Annotated[float, Field(ge=0, le=100), NOT_A_FLAG] | None = field(
        None,
        title="KL penalty",
        description=f"Holds it near the starting policy. Empty means 0, or {RL_DEFAULTS['kl']} for a controller.",
        advanced=True,
    )
    clip: Annotated[float, Field(gt=0, lt=1), NOT_A_FLAG] = field(0.2, title="Clip range", advanced=True)
    epochs: Annotated[int, Field(ge=1, le=100), NOT_A_FLAG] = field(2, title="Epochs per update", advanced=True)
    batch_size: BatchSize = field(256, title="Transitions per minibatch", advanced=True)
    keep_groups: CountOrZero = field(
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
    feature_servers: options.FeatureServers = None
    seed: RunSeed = 0


def checkpoint_names(params: ReinforceParams) -> dict[int, str]:
    return names_by_step(str(params.name), params.iterations, params.save_every)


def update_key(iteration: int) -> str:
    return f"update {iteration}"


def _items(params: ReinforceParams, tasks: list[str]) -> tuple[dict[str, dict[str, Any]], dict[str, int]]:
    """An iteration has two stages: its episodes, and then its update. No two groups share an initial state."""
    items: dict[str, dict[str, Any]] = {}
    stages = {}
    for iteration in range(1, params.iterations + 1):
        numbers = range((iteration - 1) * params.groups, iteration * params.groups)
        starts = [(tasks[number % len(tasks)], _FIRST_INDEX + number // len(tasks)) for number in numbers]
        for task, index in sorted(starts):
            for sample in range(params.group_size):
                key = EpisodeKey(task=task, split="train", seed=params.seed, index=index, sample=sample)
                items[name := f"{task}/{index}/{sample}"] = {"iteration": iteration, "key": key.model_dump()}
                stages[name] = 2 * iteration - 2
        items[update_key(iteration)], stages[update_key(iteration)] = {"iteration": iteration}, 2 * iteration - 1
    return items, stages


class Reinforce(TrainingKind[ReinforceParams]):
    title = "RL fine-tuning (GRPO)"
    description = "Improve a checkpoint on its own rollouts: of several tries from one initial state, favour the best."
    params = ReinforceParams
    executor = "jobs.kinds.reinforce.executor:ReinforceExecutor"
    preemptible = improves_policy = several_samples = True
    bookkeeping = ("keep_groups", "feature_servers")
    step_name = "iteration"
    curves = {
        "success": Curve("Success while exploring", percent=True, smooth=True),
        "score": Curve("Score while exploring", percent=True, smooth=True),
        "return": Curve("Return while exploring", smooth=True),
        "useful_groups": Curve("Useful groups"),
        "kl": Curve("KL from the reference policy"),
        "clip_fraction": Curve("Clip fraction", percent=True),
        "first_ratio_error": Curve("Ratio's distance from 1 before the update"),
        **TrainingKind.curves,
        **dict.fromkeys(("dropped_groups", "transitions"), Curve("")),
    }

    def plan(self, params: ReinforceParams) -> Plan:
        from jobs.results.metrics import METRICS  # SciPy would delay the start of every run

        benchmark = benchmarks.find(params.benchmark)
        rollouts.check_split(benchmark, "train")
        if not benchmarks.repeats(benchmark):
            problem = f"{benchmark.name} does not repeat, and the episodes of a group must share an initial state."
            raise BadParameters({"benchmark": problem})
        rollouts.check_total("iterations", params.iterations * params.groups * params.group_size)
        start = resolve(params.policy)
        if not start.capabilities.tunable:
            able = ", ".join(name for name, each in backends.loaded().items() if each.tuner)
            cause = "gives neither log-probabilities nor gradients"
            raise BadParameters({"policy": f"{params.policy} {cause}. Controllers do, and these back ends: {able}."})
        tuned, usual = start.tuned(params.lora_rank, params.feature_servers)
        if params.noise and "noise" not in usual:
            problem = f"{start.name} is {start.what}, which explores by sampling and takes no noise."
            raise BadParameters({"noise": problem})
        own = options.PolicyOptions(policy=params.policy, feature_servers=params.feature_servers)
        free_name = outputs.unused_name(Output.CHECKPOINT, f"{params.policy}-grpo")
        defaults = {**usual, "reward": METRICS[benchmark.metric].reward, "name": free_name}
        params = params.model_copy(update={key: each for key, each in defaults.items() if getattr(params, key) is None})
        names = list(checkpoint_names(params).values())
        validation = {"benchmark": benchmark.name, "split": "validation", "episodes": params.validation_episodes}
        validation |= params.model_dump(include={"feature_servers"})
        validated = [params.policy, *names] if params.validation_episodes else []
        items, stages = _items(params, benchmark.tasks)
        return Plan(
            title=f"RL fine-tune {params.policy} as {params.name}",
            params=params,
            items=items,
            stages=stages,
            needs=[start.output],
            requires=[*requirements.of_simulators([benchmark.simulator]), *start.requirements(own)],
            policy=tuned,
            makes=[(Output.CHECKPOINT, name) for name in reversed(names)],
            fields=rollouts.run_fields(benchmark, str(params.name), "train"),
            followers=[("evaluate", validation | {"policy": name}) for name in validated],
        )

    def finish(self, run: Run) -> dict[str, Any]:
        def values(name: str) -> QuerySet[Any, float]:
            return run.metrics.filter(name=name).order_by("step").values_list("value", flat=True)

        metric = Benchmark.objects.get(runs=run).metric
        return {
            "checkpoint": run.params["name"],
            "iterations": run.params["iterations"],
            "metric": metric,  # while exploring, in the first and the last iteration
            "first": values(metric).first(),
            "last": values(metric).last(),
            **{name: round(sum(values(name))) for name in ("useful_groups", "dropped_groups", "errors")},
        }

    def page_context(self, run: Run) -> dict[str, Any]:
        """`samples` has one group's episodes for the first and the latest iteration that have been learnt from."""
        learnt = run.metrics.aggregate(iterations=Max("step", default=0))["iterations"]
        kept = run.episodes.filter(item__payload__iteration__lte=learnt).select_related("item").order_by("item_id")
        samples = {
            one.item.payload["iteration"]: list(kept.filter(task=one.task, index=one.index)[:_SAMPLES_SHOWN])
            for one in (kept.first(), kept.last())
            if one and one.item
        }
        return super().page_context(run) | {"samples": samples}
