"""The parameters and the plan of a stress test."""

import math
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal

from django.template.defaultfilters import pluralize
from pydantic import BeforeValidator, Field

from jobs.catalog import benchmarks
from jobs.catalog.testbeds import refusing, testbed_of
from jobs.errors import BadParameters
from jobs.kind import Plan
from jobs.kinds.common import rollouts
from jobs.kinds.evaluate.base import ServerLabel, row_name
from jobs.kinds.stress import grid, reuse
from jobs.models import Benchmark, Run
from jobs.params import NOT_A_FLAG, EpisodeCount, field, validate
from jobs.queue.backlog import EpisodeGrid
from jobs.serving.source import resolve
from rollyard.env import protocol
from simulators.registry import simulators

USUAL_PAIRS = 80  # for each condition


def _as_text(given: Any) -> Any:
    """Python's callers may give a list, or a map from factors to a level or a list of levels."""
    if isinstance(given, dict):
        listed = {name: levels if isinstance(levels, list) else [levels] for name, levels in given.items()}
        given = [f"{name}:{level}" for name, levels in listed.items() for level in levels]
    return ";".join(map(str, given)) if isinstance(given, list | tuple) else given


class StressParams(rollouts.RolloutParams):
    episodes: EpisodeCount | None = field(  # type: ignore[assignment]  # the plan fills it in
        None,
        title="Episodes per task",
        description=f"For the control and for each condition. Leave empty for about {USUAL_PAIRS} over all tasks.",
    )
    factors: Annotated[str, Field(max_length=5000), BeforeValidator(_as_text)] | None = field(
        None,
        title="Factors",
        description="Such as light, camera:5, camera:15. A bare name takes its usual levels. Leave empty for all.",
    )
    split: Literal["test", "validation"] = field(
        "test",
        title="Split",
        description="Look for a weakness to train against on validation episodes, and report test episodes.",
        advanced=True,
    )
    label: ServerLabel = None
    beside: Annotated[int, Field(ge=1, lt=2**63), NOT_A_FLAG] | None = field(
        None,
        title="Compare with run",
        description="The number of a finished stress test of another policy, whose episodes this one plays.",
        advanced=True,
    )


@dataclass(frozen=True)
class Design:
    """What a launch would roll out."""

    plan: Plan
    conditions: int
    pairs: int  # the episodes of the control, and of each condition
    by_expert: int
    donor: Run | None
    reused: int

    @property
    def episodes(self) -> int:
        """Those that the policy will play."""
        return (1 + self.conditions) * self.pairs - self.reused

    def __str__(self) -> str:
        what = f"{self.conditions} condition{pluralize(self.conditions)}"
        if self.reused < self.pairs:
            what = f"a control and {what}"
        each = " each" if self.conditions > 1 or self.reused < self.pairs else ""
        said = [f"This plays {self.episodes:,} episode{pluralize(self.episodes)}: {what} of {self.pairs:,}{each}."]
        if self.donor:
            part = "The control is" if self.reused == self.pairs else f"{self.reused:,} of the control's are"
            said.append(f"{part} reused from run {self.donor.pk}, if trial episodes still go exactly as they did.")
        if self.by_expert:
            said.append(f"The expert plays {self.by_expert:,} more, without video, to show if the task stays possible.")
        return " ".join(said)


def design(params: StressParams) -> Design:
    """Raises BadParameters."""
    benchmark, source = benchmarks.find(params.benchmark), resolve(params.policy)
    params = _like_the_earlier_test(params, benchmark) if params.beside else params
    name, episodes = row_name(params.policy, params.label), params.episodes or _usual_episodes(benchmark)
    params = params.model_copy(update={"episodes": episodes})
    plan = rollouts.plan(f"Stress-test {name} on {benchmark.name}", benchmark, params.split, source, params)
    with refusing("factors"):
        conditions = grid.conditions_for(params.factors, testbed_of(benchmark))
    physical = [each for each in conditions if (factor := grid.factor_of(each)) and factor.changes_physics]
    has_referee = physical and benchmarks.has_expert(benchmark) and not source.capabilities.privileged
    refereed = ["", *physical] if has_referee else []
    donor, reused = reuse.best(reuse.donors(benchmark, source, params.split, params), episodes)
    passes: list[dict[str, Any]] = [{"reuse": donor and donor.pk}, *({"perturb": each} for each in conditions)]
    passes += [{"perturb": each, "by_expert": True} for each in refereed]
    items = EpisodeGrid(benchmark.tasks, params.split, params.seed, episodes, passes)
    rollouts.check_total("episodes", len(items))
    params = params.model_copy(update={"factors": ",".join(conditions)})
    plan = replace(plan, params=params, items=items, fields={**plan.fields, "policy": name})
    pairs = episodes * len(benchmark.tasks)
    return Design(plan, len(conditions), pairs, len(refereed) * pairs, donor, reused)


def _like_the_earlier_test(params: StressParams, benchmark: Benchmark) -> StressParams:
    """Takes what was left empty from the test of `beside`, and refuses now what could not be compared at the end."""
    earlier = Run.stress_tests().filter(pk=params.beside or 0, status=Run.Status.SUCCEEDED).first()
    if earlier is None:
        raise BadParameters({"beside": f"Run {params.beside} is no finished stress test."})
    empty = [name for name in ("episodes", "factors", "max_steps") if not getattr(params, name)]
    params = params.model_copy(update={name: earlier.params[name] for name in empty})
    theirs = earlier.params | {"benchmark": earlier.benchmark}
    ours = params.model_dump(include={"split", "seed", "episodes"}) | {"benchmark": benchmark}
    if params.max_steps != theirs["max_steps"]:
        theirs["max_steps"] = theirs["max_steps"] or earlier.fingerprint.get(protocol.HORIZON)
        ours["max_steps"] = params.max_steps
    if unlike := [f"{name} {theirs[name]}, not {value}" for name, value in ours.items() if theirs[name] != value]:
        raise BadParameters({"beside": f"Run {earlier.pk} has other episodes: {'; '.join(unlike)}."})
    return params


def conditions_of(run: Run) -> list[str]:
    return run.params["factors"].split(",")


def _usual_episodes(benchmark: Benchmark) -> int:
    episodes, entry = math.ceil(USUAL_PAIRS / len(benchmark.tasks)), simulators.loaded().get(benchmark.simulator)
    return (
        min(episodes, entry.scenes_of(validate(entry.config, benchmark.config)))
        if entry and entry.scenes_of
        else episodes
    )
