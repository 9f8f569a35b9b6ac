"""Launches many evaluations as one group: a sweep, a leaderboard's missing cells, or a rematch on fresh scenes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from django.contrib.auth.models import User
from django.db import transaction
from django.db.models import Max

from jobs.errors import BadParameters, Refused
from jobs.launching import launch
from jobs.models import Benchmark, Checkpoint, Episode, Group, Run
from jobs.params import EXPERT, ZERO, EpisodeCount, Line, Params, PolicyName, Seed, StepLimit, field, validate
from jobs.results.standings import Board, covers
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
    params: dict[str, Any]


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


@transaction.atomic
def launch_evaluations(name: str, cells: Sequence[Mapping[str, Any]], owner: User | None) -> Group:
    """All of them, or none."""
    if len(cells) > MAX_RUNS_PER_GROUP:
        raise BadParameters({"policy": f"That makes {len(cells)} runs; a group takes at most {MAX_RUNS_PER_GROUP}."})
    group = Group.objects.create(name=name)
    for params in cells:
        launch("evaluate", params, owner=owner, group=group)
    return group


def missing_cells(benchmark: Benchmark, board: Board, checkpoint_names: Sequence[str]) -> list[MissingCell]:
    """Evaluations that give the baselines and the checkpoints all scenes of the board's usual seed."""
    scenes, simulator = board.usual_scenes, simulators.load_all()[0].get(benchmark.simulator)
    if scenes is None or simulator is None:  # its results outlive a plug-in, but nothing more can be played
        return []
    present = {row.policy for row in board.rows if row.has_usual_scenes} | {
        run.policy
        for run in board.underway
        if covers(run, scenes) and all(run.params[name] == scenes[name] for name in ("max_steps", "delay"))
    }
    with_expert = simulator.has_expert_for(benchmark.tasks) and not scenes["delay"]
    wanted = dict.fromkeys([*[EXPERT] * with_expert, ZERO, *checkpoint_names])
    return [MissingCell(policy, {**scenes, "policy": policy}) for policy in wanted if policy not in present]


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


def launch_rematch(runs: Sequence[Run], episodes: int, owner: User | None) -> Group:
    """The same policies under the same rules, with a seed that no run has used. Takes two, as the advice does."""
    if len(runs) != 2:
        raise Refused(f"A rematch is between two policies, not {len(runs)}.")
    if gone := [name for run in runs for name in run.deleted_inputs()]:
        raise Refused(f"The rematch cannot be launched: {', '.join(gone)} has been deleted.")
    used = [Episode.objects.aggregate(most=Max("seed", default=0))["most"]]
    used += [run.params.get("seed", 0) for run in Run.objects.filter(status__in=Run.ACTIVE)]
    seed = (max(used) + 1) % 2**31
    try:
        cells = [{**run.params, "episodes": episodes, "seed": seed, "rematch": True} for run in runs]
        return launch_evaluations(f"Rematch of {runs[0].policy[:90]} and {runs[1].policy[:90]}", cells, owner)
    except BadParameters as error:
        raise Refused(f"The rematch cannot be launched. {error}") from error
