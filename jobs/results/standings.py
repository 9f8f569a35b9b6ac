"""Leaderboards as pages show them: one board per benchmark, split and fingerprint.

What finished runs make of a board is stored beside a stamp of those runs, and worked out again when the stamp differs.
So nothing that changes a run need know of it. Rows of active runs are never stored.
"""

import hashlib
import json
import subprocess
import sys
import threading
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, fields
from typing import Any

from django.db.models import CharField
from django.db.models.functions import Cast

from jobs.models import Benchmark, Episode, Ranking, Run
from jobs.results import fingerprints, leaderboard, leaks
from jobs.results.leaderboard import Row, TaskFigures
from jobs.results.statistics import Interval
from jobs.services import python_environment

_RULES = 1  # raise it whenever a figure or a rank is worked out differently
_RIVALS_NAMED = 5
_FEW_RUNS, _FEW_EPISODES = 200, 20_000
# An evaluation's parameters that say which scenes are played and how; the others say who plays.
_SCENE_PARAMS = ("benchmark", "episodes", "seed", "max_steps", "split", "delay")

_State = tuple[Any, ...]  # begins with the id of its run
_reranking = threading.Lock()


@dataclass(slots=True)
class Standing:
    """The figures of a `Row`, under the same names, without its scenes."""

    key: str
    name: str
    policy: str
    checkpoint_id: int | None
    run_ids: list[int]
    run_to_retry: int
    metric: str
    rank: int | None
    value: float | None
    interval: Interval | None
    scene_count: int
    successes: int
    errors: int
    solved_at_reset: int
    scenes_trained_on: int
    steps_to_success: float | None
    action_change: float | None
    inference_ms: float | None
    role: str
    repeatable: bool
    unfinished: bool
    partial: bool
    unpaired: bool
    spared_by_errors: bool
    beaten_by: list[str]  # the first few
    has_usual_scenes: bool
    run: Run = field(init=False)  # the first, once `with_runs` has fetched it
    task_figures: TaskFigures = field(init=False)  # only where `boards` was asked for them


@dataclass
class Board:
    fingerprint: dict[str, Any]
    metric: str
    rows: list[Standing]
    usual_scenes: dict[str, Any] | None = None  # the parameters that most of its succeeded runs share
    differences: list[str] = field(default_factory=list)  # from the benchmark's first board
    underway: list[Run] = field(default_factory=list)  # on its benchmark, whichever board they will join

    @property
    def digest(self) -> str:
        return fingerprints.digest(self.fingerprint)


_STORED = [each.name for each in fields(Standing) if each.init]


def boards(benchmark: Benchmark, split: str = "test", *, by_task: bool = False) -> list[Board]:
    """The board with most policies comes first."""
    return boards_of([benchmark], split, by_task=by_task)[benchmark]


def boards_of(
    benchmarks: Iterable[Benchmark], split: str = "test", *, by_task: bool = False
) -> dict[Benchmark, list[Board]]:
    by_id = {benchmark.pk: benchmark for benchmark in benchmarks}
    finished, active_ids = _states(by_id, split)
    stored = Ranking.objects.filter(benchmark__in=by_id, split=split).defer(*["by_task"] * (not by_task))
    rankings = {each.benchmark_id: each for each in stored}
    active = leaderboard.counted(Run.objects.filter(pk__in=active_ids))
    live, found = _live_rows(active, by_id, split), {}
    for pk, benchmark in by_id.items():
        if finished[pk] and (pk not in rankings or rankings[pk].stamp != _stamp(benchmark, finished[pk])):
            rankings[pk] = _renewed(benchmark, split, finished[pk])
        kept = _unpack(rankings[pk], benchmark.metric, by_task) if finished[pk] else []
        found[benchmark] = _merged(kept, live[pk], [run for run in active if run.benchmark_id == pk])
    return found


def store(benchmark: Benchmark, split: str) -> None:
    """Works the boards out in this process, unless they are up to date."""
    states = _states([benchmark.pk], split)[0][benchmark.pk]
    if not Ranking.objects.filter(benchmark=benchmark, split=split, stamp=_stamp(benchmark, states)).exists():
        _work_out(benchmark, split, states)


def with_runs(rows: Sequence[Standing]) -> list[Standing]:
    """Fills in `run`. A row whose run has just been deleted is left out."""
    runs = Run.objects.select_related("checkpoint").defer("preflight", "checkpoint__info")
    by_id = runs.in_bulk([row.run_ids[0] for row in rows])
    present = [row for row in rows if row.run_ids[0] in by_id]
    for row in present:
        row.run = by_id[row.run_ids[0]]
    return present


def covers(run: Run, scenes: dict[str, Any]) -> bool:
    return run.params["seed"] == scenes["seed"] and run.params["episodes"] >= scenes["episodes"]


def _states(benchmark_ids: Iterable[int], split: str) -> tuple[dict[int, list[_State]], list[int]]:
    """By benchmark, all that can change about its finished runs, whose episodes change only before `finished_at` does.

    And the ids of the active runs.
    """
    finished, active = defaultdict(list), []
    ended = Cast("finished_at", CharField())  # parsing ten thousand times would take longer than the query
    runs = leaderboard.evaluations(split).filter(benchmark__in=benchmark_ids)
    for state in sorted(runs.values_list("pk", "benchmark_id", "status", "checkpoint_id", ended)):
        if state[2] in Run.ACTIVE:
            active.append(state[0])
        else:
            finished[state[1]].append(state)
    return finished, active


def _stamp(benchmark: Benchmark, states: list[_State]) -> str:
    return hashlib.sha256(json.dumps([_RULES, _STORED, benchmark.metric, states]).encode()).hexdigest()


def _renewed(benchmark: Benchmark, split: str, states: list[_State]) -> Ranking:
    """A large board would hold up every other request for seconds, and leave the web process 100 MB larger."""
    episodes = Episode.objects.filter(run__in=[state[0] for state in states])
    current = Ranking.objects.filter(benchmark=benchmark, split=split)
    if len(states) <= _FEW_RUNS and not episodes[_FEW_EPISODES:].exists():
        _work_out(benchmark, split, states)
        return current.get()
    with _reranking:
        if not current.filter(stamp=_stamp(benchmark, states)).exists():  # another request may have seen to it
            command = [sys.executable, "-m", "jobs.results.rerank", str(benchmark.pk), split]
            subprocess.run(command, env=python_environment(), check=True)
    return current.get()


def _work_out(benchmark: Benchmark, split: str, states: list[_State]) -> None:
    counted = leaderboard.counted(Run.objects.filter(pk__in=[state[0] for state in states]))
    runs, stamp = [run for run in counted if run.fingerprint], _stamp(benchmark, states)
    packed, by_task = [], dict[int, TaskFigures]()
    for alike in leaderboard.by_fingerprint(runs):
        rows, usual = leaderboard.rank(leaderboard.make_rows(alike, benchmark.metric)), _usual_scenes(alike)
        standings = _standings(rows, split, usual)
        packed.append([alike[0].fingerprint, usual, [[getattr(each, name) for name in _STORED] for each in standings]])
        by_task |= {each.run_ids[0]: each.task_figures for each in standings}
    ranking = Ranking(
        benchmark=benchmark, split=split, stamp=stamp, boards=json.dumps(packed), by_task=json.dumps(by_task)
    )
    changing = ["stamp", "boards", "by_task"]
    Ranking.objects.bulk_create(
        [ranking], update_conflicts=True, update_fields=changing, unique_fields=["benchmark", "split"]
    )


def _usual_scenes(runs: Sequence[Run]) -> dict[str, Any] | None:
    succeeded = [run for run in runs if run.status == Run.Status.SUCCEEDED and "seed" in run.params]
    seeds = Counter(run.params["seed"] for run in succeeded)
    model = max(succeeded, key=lambda run: (seeds[run.params["seed"]], run.params.get("episodes", 0)), default=None)
    if model is None or not model.params.keys() >= set(_SCENE_PARAMS):  # an outside evaluator chooses its own
        return None
    return {name: model.params[name] for name in _SCENE_PARAMS}


def _standings(rows: Sequence[Row], split: str, usual: dict[str, Any] | None) -> list[Standing]:
    exposed, found = {None, *leaks.exposed({row.checkpoint_id for row in rows if row.checkpoint_id}, split)}, []
    for row in rows:
        succeeded = [run for run in row.runs if run.status == Run.Status.SUCCEEDED]
        own: dict[str, Any] = {
            "key": repr(leaderboard.row_key(row.run)),
            "beaten_by": row.beaten_by[:_RIVALS_NAMED],
            "has_usual_scenes": usual is not None and any(covers(run, usual) for run in succeeded),
            "scenes_trained_on": row.scenes_trained_on if row.checkpoint_id in exposed else 0,
        }
        found.append(Standing(*(own[name] if name in own else getattr(row, name) for name in _STORED)))
        found[-1].task_figures = row.task_figures
    return found


def _unpack(ranking: Ranking, metric: str, by_task: bool) -> list[Board]:
    found = [
        Board(fingerprint, metric, [Standing(*row) for row in rows], usual)
        for fingerprint, usual, rows in json.loads(ranking.boards)
    ]
    if by_task:
        figures = json.loads(ranking.by_task)
        for row in (row for board in found for row in board.rows):
            row.task_figures = figures[str(row.run_ids[0])]
    return found


def _live_rows(
    active: Sequence[Run], benchmarks: dict[int, Benchmark], split: str
) -> dict[int, list[tuple[Run, Standing]]]:
    begun = [run for run in active if run.fingerprint]
    rows = leaderboard.rows_alone(begun, [benchmarks[run.benchmark_id or 0].metric for run in begun])
    found = defaultdict(list)
    for run, standing in zip(begun, _standings(rows, split, None), strict=True):
        found[run.benchmark_id or 0].append((run, standing))
    return found


def _merged(kept: list[Board], live: Sequence[tuple[Run, Standing]], underway: list[Run]) -> list[Board]:
    """An active run shows only where its row has no succeeded run, and no later one."""
    by_digest = {board.digest: board for board in kept}
    for run, row in live:
        board = by_digest.setdefault(fingerprints.digest(run.fingerprint), Board(run.fingerprint, row.metric, []))
        rival = next((each for each in board.rows if each.key == row.key), None)
        if rival is None or (rival.unfinished and rival.run_ids[0] < run.pk):
            board.rows = sorted([*(each for each in board.rows if each is not rival), row], key=leaderboard.by_rank)
    found = sorted(by_digest.values(), key=lambda board: -len(board.rows))
    for board in found:
        board.underway, board.differences = underway, fingerprints.differences(board.fingerprint, found[0].fingerprint)
    return found
