"""The parameters, checks and planning that the kinds which roll out a policy share."""

from contextlib import suppress
from dataclasses import replace
from typing import Annotated, Any

from django.db.models import Count, Q, QuerySet, Sum
from pydantic import BeforeValidator, Field, TypeAdapter, ValidationError

from jobs.catalog import benchmarks, installations, testbeds
from jobs.errors import BadParameters, within
from jobs.kind import GpuModel, GpuUse, Plan
from jobs.models import Benchmark, Episode, Run
from jobs.params import NOT_A_FLAG, Line, Params, Seed, StepLimit, field, validate
from jobs.queue import requirements
from jobs.queue.backlog import EpisodeGrid
from jobs.results.episode_errors import headline
from jobs.serving.options import PolicyOptions
from jobs.serving.source import PolicySource
from policies.checks import Waiver
from rollyard.keys import Split
from simulators.client import REPLY_SECONDS
from simulators.registry import SimulatorEntry, simulators

MAX_EPISODES_PER_RUN = 100_000
_FLAG = TypeAdapter(bool)

Stride = Annotated[int, Field(ge=1, le=100_000), NOT_A_FLAG]


def _waived_checks(given: Any) -> str | bool | None:
    """Returns True for all checks, or their names as the preflight spells them."""
    if isinstance(given, list):
        given = ",".join(map(str, given))
    with suppress(ValidationError):  # then it is not a flag
        return _FLAG.validate_python(given) or None
    if not isinstance(given, str | None):
        raise ValueError("Give true, or the names of checks with commas between them")
    return ", ".join(sorted(Waiver.of(given).names)) or None


WaivedChecks = Annotated[str | bool | None, BeforeValidator(_waived_checks)]


class _Where(Params):
    benchmark: Line = field(title="Benchmark", description="A suite, or one task.", choices="benchmark")


class RolloutParams(PolicyOptions, _Where):
    episodes: int
    seed: Seed = field(
        0, title="Seed", description="The same seed gives every policy the same initial states.", advanced=True
    )
    max_steps: StepLimit | None = field(
        None, title="Episode step limit", description="Leave empty for the benchmark's own.", advanced=True
    )
    simulator_timeout: Annotated[float, Field(gt=0, le=86_400), NOT_A_FLAG] = field(
        REPLY_SECONDS,
        title="Simulator deadline",
        description="Seconds for one reply. After that the simulator is killed, and the episode tried again.",
        advanced=True,
    )
    episode_timeout: Annotated[float, Field(gt=0, le=604_800), NOT_A_FLAG] | None = field(
        None,
        title="Episode deadline",
        description="Wall-clock seconds, after which an episode is an error. Leave empty for none.",
        advanced=True,
    )
    ignore_mismatch: WaivedChecks = field(
        None,
        title="Checks to waive",
        description="For a shift that you intend: names such as 'control rate, image: wrist', or true for all.",
        advanced=True,
    )


def plan(
    title: str, benchmark: Benchmark, split: Split, source: PolicySource, params: RolloutParams, delay: int = 0
) -> Plan:
    served = _simulator(benchmark).tunnelled
    if source.capabilities.privileged and not benchmarks.has_expert(benchmark):
        advice = " Give rollyard.serve_env one, as expert=." if served else ""
        raise BadParameters({"policy": f"{benchmark.name} has no scripted expert.{advice}"})
    source.check(params, delay)
    check_split(benchmark, split, params.seed, params.episodes)
    check_total("episodes", params.episodes * len(benchmark.tasks))
    return Plan(
        title=title,
        params=params,
        items=EpisodeGrid(benchmark.tasks, split, params.seed, params.episodes),
        needs=[source.output],
        requires=[*requirements.of_simulators([benchmark.simulator]), *source.requirements(params)],
        fields=run_fields(benchmark, source.name, split) | source.run_fields(params.connections),
        gpu=_gpu_use(benchmark, source, params),
    )


def perturbed(plan: Plan, benchmark: Benchmark, typed: str | None, *, ranges: bool = False) -> Plan:
    """The plan with every episode under this condition, if there is one. Its parameters must have `perturb`."""
    if not (condition := testbeds.checked_condition(typed or "", benchmark, ranges=ranges)):
        return plan
    params, fields = plan.params.model_copy(update={"perturb": condition}), {**plan.fields, "perturb": condition}
    return replace(plan, title=f"{plan.title}, under {condition}", params=params, fields=fields)


def _gpu_use(benchmark: Benchmark, source: PolicySource, params: RolloutParams) -> GpuModel | GpuUse:
    if model := source.gpu_model():
        return replace(model, key=f"{model.key} {benchmark.simulator} {getattr(params, 'batch', None)}")
    return "none" if _simulator(benchmark).runs_elsewhere else "light"


def run_fields(benchmark: Benchmark, policy: str, split: Split) -> dict[str, Any]:
    return {"benchmark": benchmark, "policy": policy, "split": split, "serial": _simulator(benchmark).one_client}


def _simulator(benchmark: Benchmark) -> SimulatorEntry:
    if (entry := simulators.loaded().get(benchmark.simulator)) is None:
        if benchmark.has_own_evaluator:
            raise BadParameters({"benchmark": "This one has an evaluator of its own. Launch it with that recipe."})
        raise BadParameters({"benchmark": f"Its simulator, {benchmark.simulator}, is not installed or fails to load."})
    if not installations.is_usable(benchmark.simulator):
        advice = f"Install it on the Simulators page, or run: rollyard install {benchmark.simulator}"
        raise BadParameters({"benchmark": f"{entry.title} is not installed. {advice}"})
    return entry


def check_total(parameter: str, episodes: int) -> None:
    if episodes > MAX_EPISODES_PER_RUN:
        problem = f"That makes {episodes:,} episodes; a run takes at most {MAX_EPISODES_PER_RUN:,}."
        raise BadParameters({parameter: problem})


def check_split(benchmark: Benchmark, split: Split, seed: int = 0, episodes: int = 0) -> None:
    check_published(_simulator(benchmark), benchmark, split, seed, episodes)


def check_published(entry: SimulatorEntry, benchmark: Benchmark, split: Split, seed: int, episodes: int) -> None:
    """Running a published initial state again under another name would count it twice."""
    if entry.scenes_of is None:
        return
    with within("benchmark"):
        published = entry.scenes_of(validate(entry.config, benchmark.config))
    only = f"{benchmark.name} has only its {published} published test episodes"
    if split != "test":
        raise BadParameters({"benchmark": f"{only}, and no {split} split."})
    if seed:
        raise BadParameters({"seed": f"{only}, so the seed must be 0."})
    if episodes > published:
        raise BadParameters({"episodes": f"{only}."})


def tally(episodes: QuerySet[Episode]) -> dict[str, int]:
    return episodes.aggregate(
        episodes=Count("id"),
        successes=Count("id", filter=Q(outcome="success")),
        failures=Count("id", filter=Q(outcome="failure")),
        errors=Count("id", filter=Q(outcome="error")),
        solved_at_reset=Count("id", filter=Q(solved_at_reset=True)),
        steps=Sum("steps", default=0),
    )


def only_errors(run: Run) -> str:
    first = run.episodes.earliest("id")
    return f"Every episode ended in an error. The first: {headline(first.error)}"
