"""Leaderboards as pages show them: one board per benchmark, split and fingerprint.

The rows of finished runs are cached under a key that is computed from those runs, and recomputed when the key changes.
So code that changes a run never has to invalidate the cache. Rows of active runs are never cached.
"""

import hashlib
import json
import sys
import threading
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, fields
from typing import Any

from django.db.models import CharField
from django.db.models.functions import Cast

from jobs.models import Benchmark, Episode, Ranking, Run
from jobs.processes.interpreter import python_environment
from jobs.processes.process import output_of
from jobs.results import episode_sets, fingerprints, leaderboard, leaks, platforms, rules
from jobs.results.episode_sets import NamedSet, SetOption
from jobs.results.grouping import grouped
from jobs.results.leaderboard import Row, TaskFigures
from jobs.results.statistics import Interval

_CACHE_VERSION = 4  # raise it whenever a figure, a rank or a cached sentence is computed differently
_RIVALS_NAMED = 5
_FEW_RUNS, _FEW_EPISODES = 200, 20_000
_CHOICES_KEPT = 8  # how many of the sets that readers have asked for stay cached, per benchmark and split
_RULE_PARAMS = ("benchmark", "max_steps", "split", "delay")  # the launch parameters that a board's rows share

_State = tuple[Any, ...]  # begins with the id of its run
_reranking = threading.Lock()


@dataclass(slots=True)
class CachedRow:
    """The figures of a `Row`, under the same names, without its episodes."""

    key: str
    name: str
    policy: str
    checkpoint_id: int | None
    run_ids: list[int]
    run_to_retry: int
    metric: str
    rank: int | None
    last_rank: int | None
    set_name: str
    own_set: str  # the name of all the episodes that it has
    lacking_count: int
    lacking_set: str
    other_starts: int
    value: float | None
    interval: Interval | None
    episode_count: int
    valued_count: int
    unvalued_count: int
    own_count: int
    own_value: float | None
    mostly_left_out: bool
    successes: int
    errors: int
    solved_at_reset: int
    episodes_trained_on: int
    steps_to_success: float | None
    action_change: float | None
    inference_ms: float | None
    role: str
    in_own_process: bool
    launchable: bool
    retriable: bool
    reported_by: list[str]
    repeatable: bool
    unfinished: bool
    partial: bool
    held_back: bool
    disagreements: list[str]
    variation: str
    supersedes: list[int]
    waived: list[str]
    renderers: list[str]
    out_of_bounds: float
    beaten_through_errors: bool
    beaten_by: list[str]  # the first few
    run: Run = field(init=False)  # the first, once `with_runs` has fetched it
    task_figures: TaskFigures = field(init=False)  # only where `boards` was asked for them


@dataclass
class Board:
    fingerprint: dict[str, Any]
    metric: str
    rows: list[CachedRow]
    limit: int | None = None  # see `rules.given_limit`
    rule_params: dict[str, Any] | None = None  # what launches a run for this board; None for an external evaluator
    set_name: str = ""  # names the episodes that its ranked rows are scored on
    episodes: int = 0
    as_asked: bool = False  # the reader chose that set
    set_options: list[SetOption] = field(default_factory=list)
    departures: dict[str, str] = field(default_factory=dict)  # how its rules differ from the benchmark's
    differences: list[str] = field(default_factory=list)  # the departures, and how else it differs from the first board
    earlier_code: bool = False  # its served environment has changed since, so no new run can join it
    underway: list[Run] = field(default_factory=list)  # the active runs on its benchmark, whichever board they join

    @property
    def mixed_renderers(self) -> str:
        return platforms.mixed_renderers((row.name, row.renderers) for row in self.rows)

    @property
    def digest(self) -> str:
        return fingerprints.digest(self.fingerprint)

    @property
    def mostly_left_out(self) -> list[CachedRow]:
        """The rows with most episodes come first."""
        return sorted((row for row in self.rows if row.mostly_left_out), key=lambda row: -row.own_count)

    def behind(self, largest: CachedRow) -> list[CachedRow]:
        """The ranked rows whose episodes are not those of `largest`."""
        return [row for row in self.rows if row.rank and row.own_set != largest.own_set]

    @property
    def can_complete_others(self) -> bool:
        """Whether a worker could bring any row up to the one with most episodes left out."""
        rows = [row for largest in self.mostly_left_out[:1] for row in self.behind(largest)]
        return not self.earlier_code and any(row.launchable for row in rows)


_STORED = [each.name for each in fields(CachedRow) if each.init]


def boards(
    benchmark: Benchmark, split: str = "test", *, by_task: bool = False, asked: NamedSet | None = None
) -> list[Board]:
    """First come the boards that rank a row, then those under the benchmark's rules, then those with most rows.

    Those of a served environment's earlier code come after all others.
    """
    return boards_of([benchmark], split, by_task=by_task, asked=asked)[benchmark]


def boards_of(
    benchmarks: Iterable[Benchmark], split: str = "test", *, by_task: bool = False, asked: NamedSet | None = None
) -> dict[Benchmark, list[Board]]:
    """A board keeps its default set if no row of it has the one that is `asked` for."""
    by_id = {benchmark.pk: benchmark for benchmark in benchmarks}
    finished, active_ids = _states(by_id, split)
    stored = Ranking.objects.filter(benchmark__in=by_id, split=split, choice=_choice(asked))
    rankings = {each.benchmark_id: each for each in (stored if by_task else stored.defer("by_task"))}
    active = leaderboard.counted(Run.objects.filter(pk__in=active_ids))
    live, found = _live_rows(active, by_id, split), {}
    for pk, benchmark in by_id.items():
        if finished[pk] and (pk not in rankings or rankings[pk].cache_key != _cache_key(benchmark, finished[pk])):
            rankings[pk] = _refreshed(benchmark, split, finished[pk], asked)
        kept = _unpack(rankings[pk], benchmark.metric, by_task) if finished[pk] else []
        found[benchmark] = _in_order(
            benchmark, _merged(kept, live[pk]), [run for run in active if run.benchmark_id == pk]
        )
    return found


def store(benchmark: Benchmark, split: str, asked: NamedSet | None = None) -> None:
    """Computes and caches the boards in this process, unless the cache is up to date."""
    states = _states([benchmark.pk], split)[0][benchmark.pk]
    current = Ranking.objects.filter(benchmark=benchmark, split=split, choice=_choice(asked))
    if not current.filter(cache_key=_cache_key(benchmark, states)).exists():
        _compute(benchmark, split, states, asked)


def with_runs(rows: Sequence[CachedRow]) -> list[CachedRow]:
    """Fills in `run`. A row whose run has just been deleted is left out."""
    runs = Run.objects.select_related("checkpoint").defer("preflight", "checkpoint__info_json")
    by_id = runs.in_bulk([row.run_ids[0] for row in rows])
    present = [row for row in rows if row.run_ids[0] in by_id]
    for row in present:
        row.run = by_id[row.run_ids[0]]
    return present


def _states(benchmark_ids: Iterable[int], split: str) -> tuple[dict[int, list[_State]], list[int]]:
    """Returns what the cache key needs to know of each benchmark's finished runs, and the ids of the active runs.

    Episodes need not be read, because whatever changes a run's episodes later changes its `finished_at`.
    """
    finished, active = defaultdict(list), []
    ended = Cast("finished_at", CharField())  # parsing ten thousand times would take longer than the query
    runs = leaderboard.evaluations(split).filter(benchmark__in=benchmark_ids)
    successions = Run.superseded_by.through.objects.filter(to_run__archived=False)
    superseded = set(successions.values_list("from_run", flat=True))
    for state in sorted(runs.values_list("pk", "benchmark_id", "status", "checkpoint_id", ended)):
        if state[2] in Run.ACTIVE:
            active.append(state[0])
        else:
            finished[state[1]].append((*state, state[0] in superseded))
    return finished, active


def _cache_key(benchmark: Benchmark, states: list[_State]) -> str:
    return hashlib.sha256(json.dumps([_CACHE_VERSION, _STORED, benchmark.metric, states]).encode()).hexdigest()


def _choice(asked: NamedSet | None) -> str:
    return hashlib.sha256(asked.name.encode()).hexdigest() if asked else ""


def _refreshed(benchmark: Benchmark, split: str, states: list[_State], asked: NamedSet | None) -> Ranking:
    """A large board gets its own process: here it would block other requests for seconds, and keep 100 MB."""
    episodes = Episode.objects.filter(run__in=[state[0] for state in states])
    if len(states) <= _FEW_RUNS and not episodes[_FEW_EPISODES:].exists():
        return _compute(benchmark, split, states, asked)
    current = Ranking.objects.filter(benchmark=benchmark, split=split, choice=_choice(asked))
    with _reranking:
        if not current.filter(cache_key=_cache_key(benchmark, states)).exists():  # another request may have seen to it
            arguments = [str(benchmark.pk), split, asked.name if asked else ""]
            output_of([sys.executable, "-m", "jobs.results.rerank", *arguments], python_environment())
        return current.get()


def _compute(benchmark: Benchmark, split: str, states: list[_State], asked: NamedSet | None) -> Ranking:
    counted = leaderboard.counted(Run.objects.filter(pk__in=[state[0] for state in states]))
    runs, cache_key = [run for run in counted if run.fingerprint], _cache_key(benchmark, states)
    packed, by_task = [], dict[int, TaskFigures]()
    for alike in leaderboard.by_fingerprint(runs):
        if not (whole := leaderboard.make_rows(alike, benchmark.metric)):
            continue
        chosen, rows = leaderboard.score_alike(whole, asked)
        own_sets = {row.run.pk: episode_sets.name_of(row.results, row.tasks) for row in whole}
        cached = _cached_rows(leaderboard.rank(rows), split, own_sets)
        about = [rules.given_limit(alike), _rule_params(alike), chosen.name, len(chosen), chosen.as_asked]
        values = [[getattr(each, name) for name in _STORED] for each in cached]
        packed.append([alike[0].fingerprint, about, chosen.options, values])
        by_task |= {each.run_ids[0]: each.task_figures for each in cached}
    ranking = Ranking(benchmark=benchmark, split=split, choice=_choice(asked), cache_key=cache_key)
    ranking.boards, ranking.by_task = json.dumps(packed), json.dumps(by_task)
    changing = ["cache_key", "boards", "by_task"]
    Ranking.objects.bulk_create(
        [ranking], update_conflicts=True, update_fields=changing, unique_fields=["benchmark", "split", "choice"]
    )
    if asked:
        others = Ranking.objects.filter(benchmark=benchmark, split=split).exclude(choice__in=["", ranking.choice])
        others.filter(pk__in=list(others.order_by("-pk").values_list("pk", flat=True)[_CHOICES_KEPT:])).delete()
    return ranking


def _rule_params(runs: Sequence[Run]) -> dict[str, Any] | None:
    for run in runs:
        if run.status == Run.Status.SUCCEEDED and run.params.keys() >= {"episodes", *_RULE_PARAMS}:
            return {name: run.params[name] for name in _RULE_PARAMS}
    return None


def _cached_rows(rows: Sequence[Row], split: str, own_sets: dict[int, str]) -> list[CachedRow]:
    exposed, found = {None, *leaks.exposed({row.checkpoint_id for row in rows if row.checkpoint_id}, split)}, []
    for row in rows:
        own: dict[str, Any] = {
            "key": repr((*leaderboard.row_key(row.run), row.held_back and row.run.pk)),
            "beaten_by": row.beaten_by[:_RIVALS_NAMED],
            "own_set": own_sets.get(row.run.pk, ""),
            "lacking_set": episode_sets.name_of(row.lacking, row.tasks),
            "episodes_trained_on": row.episodes_trained_on if row.checkpoint_id in exposed else 0,
        }
        found.append(CachedRow(*(own[name] if name in own else getattr(row, name) for name in _STORED)))
        found[-1].task_figures = row.task_figures
    return found


def _unpack(ranking: Ranking, metric: str, by_task: bool) -> list[Board]:
    found = []
    for fingerprint, about, set_options, rows in json.loads(ranking.boards):
        found.append(Board(fingerprint, metric, [CachedRow(*row) for row in rows], *about))
        found[-1].set_options = [SetOption(*option) for option in set_options]
    if by_task:
        figures = json.loads(ranking.by_task)
        for row in (row for board in found for row in board.rows):
            row.task_figures = figures[str(row.run_ids[0])]
    return found


def _live_rows(
    active: Sequence[Run], benchmarks: dict[int, Benchmark], split: str
) -> dict[int, list[tuple[Run, CachedRow]]]:
    begun = [run for run in active if run.fingerprint]
    rows = leaderboard.rows_alone(begun, [benchmarks[run.benchmark_id or 0].metric for run in begun])
    return grouped(zip(begun, _cached_rows(rows, split, {}), strict=True), lambda pair: pair[0].benchmark_id or 0)


def _merged(kept: list[Board], live: Sequence[tuple[Run, CachedRow]]) -> list[Board]:
    """Adds the rows of active runs. One is shown only if its policy has no succeeded run and no later run."""
    by_digest = {board.digest: board for board in kept}
    for run, row in live:
        first = Board(run.fingerprint, row.metric, [], rules.given_limit([run]))
        board = by_digest.setdefault(first.digest, first)
        rival = next((each for each in board.rows if each.key == row.key), None)
        if rival is None or (rival.unfinished and rival.run_ids[0] < run.pk):
            board.rows = sorted([*(each for each in board.rows if each is not rival), row], key=leaderboard.by_rank)
    return list(by_digest.values())


def _in_order(benchmark: Benchmark, found: list[Board], underway: list[Run]) -> list[Board]:
    for board in found:
        board.underway, board.departures = underway, rules.departures(benchmark, board.fingerprint, board.limit)
        board.earlier_code = rules.of_earlier_code(benchmark, board.fingerprint)
    found = sorted(
        found, key=lambda board: (board.earlier_code, not board.episodes, bool(board.departures), -len(board.rows))
    )
    for board in found:
        remarks = rules.remarks(board.fingerprint, board.departures, found[0].fingerprint, found[0].departures)
        board.differences = ["earlier code", *remarks] if board.earlier_code else remarks
    return found
