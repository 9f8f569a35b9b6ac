"""Launches many evaluations as one group: a sweep, a delay sweep, a leaderboard's missing cells, or a replication."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any, Literal

from django.contrib.auth.models import User
from django.db.models import Max

from jobs.catalog import benchmarks
from jobs.catalog.labels import Labels
from jobs.errors import BadParameters, Refused, renaming
from jobs.launch.launching import launch_group
from jobs.models import Benchmark, Checkpoint, Episode, Group, Run
from jobs.models.checkpoints import UNLOADABLE
from jobs.params import (
    EXPERT,
    ZERO,
    EpisodeCount,
    Line,
    NumberRanges,
    PolicyName,
    RunSeed,
    StepLimit,
    field,
    numbers_in,
    validate,
)
from jobs.queue import lifecycle
from jobs.results.cached_boards import Board
from jobs.results.episode_sets import NamedSet
from jobs.serving.source import resolve
from policies.chunking import GUIDED, RECEDING, Schedule
from simulators.registry import simulators

MAX_RUNS_PER_GROUP = 500


class SweepParams(Labels):
    policies: list[PolicyName] = field(title="Policies", choices="policy")
    benchmarks: list[Line] = field(title="Benchmarks", choices="benchmark")
    episodes: EpisodeCount = field(20, title="Episodes per task")
    seed: RunSeed = 0
    split: Literal["test", "validation"] = field("test", title="Split", advanced=True)
    max_steps: StepLimit | None = field(
        None, title="Episode step limit", description="Empty keeps each benchmark's own.", advanced=True
    )


class DelaySweepParams(Labels):
    policies: list[PolicyName] = field(title="Policies", choices="checkpoint")
    benchmark: Line = field(title="Benchmark", choices="benchmark")
    delays: NumberRanges = field("0,2,4,8", title="Delays", description="In simulated steps.")
    executes: NumberRanges = field(
        "8",
        title="Actions executed per chunk",
        description="Pairs outside delay ≤ execute ≤ chunk − delay are left out.",
    )
    episodes: EpisodeCount = field(50, title="Episodes per task")
    real_time_chunking: bool = field(False, title="Also evaluate flow policies with Real-Time Chunking")
    seed: RunSeed = 0
    split: Literal["test", "validation"] = field("test", title="Split", advanced=True)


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
    with renaming({"policy": "policies", "benchmark": "benchmarks"}):
        return launch_evaluations(f"Sweep of {len(policies)} × {len(benchmarks)}", cells, owner)


def launch_delay_sweep(values: Mapping[str, Any], *, owner: User | None = None) -> Group:
    params = validate(DelaySweepParams, values)
    if not params.policies:
        raise BadParameters({"policies": "Choose at least one."})
    common = params.model_dump(include={"benchmark", "episodes", "seed", "split", *Labels.model_fields})
    with renaming({"policy": "policies", "delay": "delays", "execute": "executes"}):
        cells = [common | cell for policy in dict.fromkeys(params.policies) for cell in _delay_cells(policy, params)]
        return launch_evaluations(f"Delay sweep on {params.benchmark}"[:200], cells, owner)


def _delay_cells(policy: str, params: DelaySweepParams) -> Iterator[dict[str, Any]]:
    source = resolve(policy)
    if not (can := source.capabilities).chunked:
        raise BadParameters({"policy": f"{source.why_no_chunks} A delay means nothing to it."})
    # Whether the server at a bare address can be guided is not known until it answers.
    modes = [RECEDING, GUIDED] if params.real_time_chunking and can.guidable and source.output else [RECEDING]
    pairs = [
        (execute, delay)
        for execute, delay in product(numbers_in(params.executes), numbers_in(params.delays))
        if not Schedule(execute=execute, delay=delay).problem(can.horizon or 2**31, None)
    ]
    if not pairs:
        raise BadParameters({"delay": f"No pair keeps delay ≤ execute ≤ chunk − delay for {policy}."})
    for mode, (execute, delay) in product(modes, pairs):
        yield {"policy": policy, "mode": mode, "execute": execute, "delay": delay}


def launch_evaluations(name: str, cells: Sequence[Mapping[str, Any]], owner: User | None) -> Group:
    """Queues all the evaluations or none."""
    if len(cells) > MAX_RUNS_PER_GROUP:
        raise BadParameters({"policy": f"That makes {len(cells)} runs; a group takes at most {MAX_RUNS_PER_GROUP}."})
    return launch_group(name, "evaluate", cells, owner)


def missing_cells(benchmark: Benchmark, board: Board, checkpoint_names: Sequence[str]) -> list[MissingCell]:
    """Evaluations that give the baselines and the checkpoints all the episodes that the board is scored on."""
    rules, simulator = board.rule_params, simulators.loaded().get(benchmark.simulator)
    if rules is None or not board.episodes or simulator is None:  # results outlive a plug-in, but get no more
        return []
    if board.earlier_code:  # a new run would join another board
        return []
    seeds = {seed: max(indices) + 1 for seed, indices in NamedSet.parse(board.set_name).by_seed().items()}
    underway = [run for run in board.underway if rules.items() <= run.params.items()]
    present = {row.policy for row in board.rows if not row.lacking_count and not row.unfinished}
    baselines = [EXPERT, ZERO] if benchmarks.has_expert(benchmark) and not rules["delay"] else [ZERO]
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


def loadable(checkpoint_names: Sequence[str]) -> list[str]:
    """Those that a worker can run. Any other would make a whole group's launch fail."""
    others = set(Checkpoint.objects.filter(UNLOADABLE, name__in=checkpoint_names).values_list("name", flat=True))
    return [name for name in checkpoint_names if name not in others]


def checkpoints_for(benchmark: Benchmark) -> list[str]:
    """The last checkpoint of each recent training whose data had one of the benchmark's tasks."""
    recent = Checkpoint.objects.filter(~UNLOADABLE, archived=False).order_by("-pk")[:200]
    known = Checkpoint.objects.filter(pk__in=recent.values("pk")).order_by("-pk")
    found = known.values_list("name", "run", "run__params__name", "learnt_from__task_counts")
    fitting = [
        name
        for name, run, last, tasks in found
        if (tasks or {}).keys() & set(benchmark.tasks) and (run is None or str(last) == name)
    ]
    return list(dict.fromkeys(fitting))


def launch_replication(runs: Sequence[Run], episodes: int, owner: User | None) -> Group:
    """Evaluates the two runs' policies again under the same rules, with a seed that no run has used."""
    if len(runs) != 2:
        raise Refused(f"A replication compares two policies, not {len(runs)}.")
    for obstacle in filter(None, map(lifecycle.lost_input, runs)):
        raise Refused(f"The replication cannot be launched. {obstacle}")
    used = [Episode.objects.aggregate(most=Max("seed", default=0))["most"]]
    used += [run.params.get("seed", 0) for run in Run.objects.filter(status__in=Run.ACTIVE)]
    seed = (max(used) + 1) % 2**31
    try:
        cells = [
            run.params | run.stated_placement | {"episodes": episodes, "seed": seed, "rematch": True} for run in runs
        ]
        return launch_evaluations(f"Replication of {runs[0].policy[:90]} and {runs[1].policy[:90]}", cells, owner)
    except BadParameters as error:
        raise Refused(f"The replication cannot be launched. {error}") from error
