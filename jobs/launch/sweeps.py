"""Launches many evaluations as one group: a sweep, a leaderboard's missing cells, or a rematch on fresh scenes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from django.contrib.auth.models import User
from django.db.models import Max

from jobs.errors import BadParameters, Refused
from jobs.launch.launching import launch_group
from jobs.models import Benchmark, Checkpoint, Episode, Group, Run
from jobs.params import EXPERT, ZERO, EpisodeCount, Line, Params, PolicyName, Seed, StepLimit, field, validate
from jobs.queue import lifecycle
from jobs.results.cached_boards import Board
from jobs.results.episode_sets import NamedSet
from simulators.registry import simulators

MAX_RUNS_PER_GROUP = 500


class SweepParams(Params):
    policies: list[PolicyName] = field(title="Policies", choices="policy")
    benchmarks: list[Line] = field(title="Benchmarks", choices="benchmark")
    episodes: EpisodeCount = field(20, title="Episodes per task")
    seed: Seed = field(0, title="Seed", advanced=True)
    split: Literal["test", "validation"] = field("test", title="Split", advanced=True)
    max_steps: StepLimit | None = field(
        None, title="Step limit", description="Empty keeps each benchmark's own.", advanced=True
    )


@dataclass(frozen=True)
class MissingCell:
    policy: str
    benchmark: str
    launches: list[dict[str, Any]]  # the parameters of an evaluation for each seed


def launch_sweep(values: Mapping[str, Any], *, owner: User | None = None) -> Group:
    params = validate(SweepParams, values)
    policies, benchmarks = list(dict.fromkeys(params.policies)), list(dict.fromkeys(params.benchmarks))
    if empty := [name for name, chosen in (("policies", policies), ("benchmarks", benchmarks)) if not chosen]:
        raise BadParameters(dict.fromkeys(empty, "Choose at least one."))
    common = params.model_dump(exclude={"policies", "benchmarks"})
    cells = [{**common, "policy": policy, "benchmark": benchmark} for benchmark in benchmarks for policy in policies]
    try:
        return launch_evaluations(f"Sweep of {len(policies)} × {len(benchmarks)}", cells, owner)
    except BadParameters as error:
        plural = {"policy": "policies", "benchmark": "benchmarks"}
        raise BadParameters({plural.get(name, name): message for name, message in error.errors.items()}) from error


def launch_evaluations(name: str, cells: Sequence[Mapping[str, Any]], owner: User | None) -> Group:
    """All of them, or none."""
    if len(cells) > MAX_RUNS_PER_GROUP:
        raise BadParameters({"policy": f"That makes {len(cells)} runs; a group takes at most {MAX_RUNS_PER_GROUP}."})
    return launch_group(name, "evaluate", cells, owner)


def missing_cells(benchmark: Benchmark, board: Board, checkpoint_names: Sequence[str]) -> list[MissingCell]:
    """Evaluations that give the baselines and the checkpoints all the episodes that the board is scored on."""
    rules, simulator = board.rule_params, simulators.loaded().get(benchmark.simulator)
    if rules is None or not board.episodes or simulator is None:  # results outlive a plug-in, but get no more
        return []
    seeds = {seed: max(indices) + 1 for seed, indices in NamedSet.parse(board.set_name).by_seed().items()}
    underway = [run for run in board.underway if rules.items() <= run.params.items()]
    present = {row.policy for row in board.rows if not row.lacking_count and not row.unfinished}
    baselines = [EXPERT, ZERO] if simulator.has_expert_for(benchmark.tasks) and not rules["delay"] else [ZERO]
    cells = []
    for policy in dict.fromkeys([*baselines, *checkpoint_names]):
        begun = [run.params for run in underway if run.policy == policy]
        launches = [
            rules | {"policy": policy, "seed": seed, "episodes": episodes}
            for seed, episodes in seeds.items()
            if not any(each["seed"] == seed and each["episodes"] >= episodes for each in begun)
        ]
        if launches and policy not in present:
            cells.append(MissingCell(policy, benchmark.name, launches))
    return cells


def checkpoints_for(benchmark: Benchmark) -> list[str]:
    """The last checkpoint of each recent training whose data had one of the benchmark's tasks."""
    recent = Checkpoint.objects.filter(archived=False).order_by("-pk")[:200]
    known = Checkpoint.objects.filter(pk__in=recent.values("pk")).order_by("-pk")
    found = known.values_list("name", "run", "run__params__name", "learnt_from__task_counts")
    fitting = [
        name
        for name, run, last, tasks in found
        if (tasks or {}).keys() & set(benchmark.tasks) and (run is None or str(last) == name)
    ]
    return list(dict.fromkeys(fitting))


def launch_replication(runs: Sequence[Run], episodes: int, owner: User | None) -> Group:
    """The same policies under the same rules, with a seed that no run has used. Takes two, as the advice does."""
    if len(runs) != 2:
        raise Refused(f"A rematch is between two policies, not {len(runs)}.")
    for obstacle in filter(None, map(lifecycle.lost_input, runs)):
        raise Refused(f"The rematch cannot be launched. {obstacle}")
    used = [Episode.objects.aggregate(most=Max("seed", default=0))["most"]]
    used += [run.params.get("seed", 0) for run in Run.objects.filter(status__in=Run.ACTIVE)]
    seed = (max(used) + 1) % 2**31
    try:
        cells = [{**run.params, "episodes": episodes, "seed": seed, "rematch": True} for run in runs]
        return launch_evaluations(f"Rematch of {runs[0].policy[:90]} and {runs[1].policy[:90]}", cells, owner)
    except BadParameters as error:
        raise Refused(f"The rematch cannot be launched. {error}") from error
