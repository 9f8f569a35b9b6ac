"""The rows of a leaderboard and their ranks, derived from episodes."""

import json
import statistics as descriptive
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Protocol

import numpy as np
from django.db.models import QuerySet

from jobs.models import Benchmark, Checkpoint, Run
from jobs.params import EXPERT, ZERO, is_url
from jobs.results import episode_results, episode_sets, fingerprints, leaks, platforms, reruns, round_robin
from jobs.results.episode_results import Result, ResultKey, Results
from jobs.results.episode_sets import EpisodeSet, NamedSet
from jobs.results.grouping import grouped
from jobs.results.metrics import METRICS
from jobs.results.statistics import Interval

_ROLES = {EXPERT: "ceiling", ZERO: "floor"}

TaskFigures = dict[str, tuple[float | None, Interval | None, int]]  # task → value, interval, episodes with a value


@dataclass(eq=False)
class Row:
    """A policy with its execution settings, pooled over its runs."""

    runs: Sequence[Run]
    results: Results  # the episodes that its figures count
    metric: str
    set_name: str = ""  # names the set that it is scored on; empty if its figures count all its episodes
    lacking: Sequence[ResultKey] = ()  # the episodes of the other rows' set that it does not have
    rank: int | None = None
    last_rank: int | None = None  # where its tie ends
    beaten_by: list[str] = field(default_factory=list)
    beaten_through_errors: bool = False  # a retry of its errors might raise its rank
    disagreements: Sequence[str] = ()  # with other runs of its policy, which are not pooled with it
    variation: str = ""  # how its pooled runs differ on the episodes that they share
    held_back: bool = False  # an earlier row that it disagrees with keeps the rank
    supersedes: Sequence[int] = ()  # the runs of its policy that have been superseded
    numbered: bool = False  # another row beside it has the same policy and settings
    superseded: bool = False  # a later run has replaced it, so it is on no board
    whole: Results | None = None  # all its episodes, if `results` holds only those of a set

    def __post_init__(self) -> None:
        self.value, self.interval, self.valued_count = episode_results.estimate(self.results.values(), self.metric)

    @property
    def run(self) -> Run:
        return self.runs[0]

    @property
    def run_ids(self) -> list[int]:
        return [run.pk for run in self.runs]

    @property
    def policy(self) -> str:
        return self.run.policy

    @property
    def checkpoint_id(self) -> int | None:
        return self.run.checkpoint_id

    @property
    def name(self) -> str:
        name = row_name(self.run, numbered=self.numbered)
        return f"{name} under {self.run.perturb}" if self.run.perturb else name

    @property
    def role(self) -> str:
        return _ROLES.get(self.run.policy, "")

    @property
    def in_own_process(self) -> bool:
        """Its policy ran in a member's process, so no page can launch it again."""
        return self.run.tunnel_id is not None

    @property
    def launchable(self) -> bool:
        """Whether a worker can run its policy."""
        return not (self.in_own_process or self.run.policy_is_elsewhere)

    @property
    def retriable(self) -> bool:
        """Whether a worker can replace its errors."""
        return not self.in_own_process and not any(run.reported_by for run in self.runs if run.pk == self.run_to_retry)

    @property
    def reported_by(self) -> list[str]:
        return sorted({run.reported_by for run in self.runs if run.reported_by})

    @property
    def tasks(self) -> list[str]:
        return self.run.fingerprint.get("tasks", [])

    @cached_property
    def outcomes(self) -> Counter[str]:
        return Counter(result.outcome for result in self.results.values())

    @property
    def episode_count(self) -> int:
        return len(self.results)

    @property
    def unvalued_count(self) -> int:
        """The episodes that its value leaves out: under a metric without bounds, its errors. It is then unranked."""
        return self.episode_count - self.valued_count

    @property
    def own_count(self) -> int:
        return len(self.whole or self.results)

    @property
    def own_value(self) -> float | None:
        """The metric over all its episodes, including those outside the set."""
        if self.own_count == self.episode_count:
            return self.value
        return episode_results.estimate((self.whole or {}).values(), self.metric)[0]

    @property
    def mostly_left_out(self) -> bool:
        """The set has at most half of its episodes, so its figure may be far from what is known of it."""
        return 0 < 2 * self.episode_count <= self.own_count

    @property
    def successes(self) -> int:
        return self.outcomes["success"]

    @property
    def errors(self) -> int:
        return self.outcomes["error"]

    @property
    def repeatable(self) -> bool:
        return all(run.repeatable for run in self.runs)

    @cached_property
    def by_task(self) -> dict[str, list[Result]]:
        found: dict[str, list[Result]] = {task: [] for task in self.tasks}
        for (task, *_), result in self.results.items():
            found.setdefault(task, []).append(result)
        return found

    @cached_property
    def task_figures(self) -> TaskFigures:
        return {task: episode_results.estimate(results, self.metric) for task, results in self.by_task.items()}

    @property
    def unfinished(self) -> bool:
        return self.run.status != Run.Status.SUCCEEDED

    @property
    def partial(self) -> bool:
        """A pooled rate weighs tasks by their counts, so it compares only where those are equal."""
        return self.unfinished or len({len(results) for results in self.by_task.values()}) != 1

    @property
    def lacking_count(self) -> int:
        return len(self.lacking)

    @property
    def other_starts(self) -> int:
        """Counts the lacking episodes that it has from another initial state. A rerun cannot replace those."""
        held = (self.results[key] for key in self.lacking if key in self.results)
        return 0 if self.unfinished else sum(result.outcome != "error" for result in held)

    @property
    def rankable(self) -> bool:
        return not (self.unfinished or self.held_back or self.unvalued_count)

    @property
    def renderers(self) -> list[str]:
        return platforms.renderers_of(self.runs)

    @property
    def waived(self) -> list[str]:
        return sorted({name for run in self.runs for name in run.waived})

    @property
    def out_of_bounds(self) -> float:
        """The share of its actions that lay far outside the action space."""
        steps = sum(result.steps for result in self.results.values())
        return sum(result.out_of_bounds for result in self.results.values()) / max(1, steps)

    @property
    def run_to_retry(self) -> int:
        """The latest run with errors, since an error counts only while no later run has replaced it."""
        return next((run for run in reversed(self.runs) if run.result.get("errors")), self.run).pk

    @cached_property
    def episodes_trained_on(self) -> int:
        return leaks.trained_on(self.runs, self.results)

    @property
    def solved_at_reset(self) -> int:
        return sum(result.solved_at_reset for result in self.results.values())

    @property
    def steps_to_success(self) -> float | None:
        return _median(result.steps for result in self.results.values() if result.outcome == "success")

    @property
    def action_change(self) -> float | None:
        return _median(result.action_change for result in self.results.values())

    @property
    def inference_ms(self) -> float | None:
        return _median(result.inference_ms for result in self.results.values())


class _Placed(Protocol):
    rank: int | None
    value: float | None


def by_rank(row: _Placed) -> tuple[float, ...]:
    return row.rank is None, row.value is None, -(row.value or 0)


def row_name(run: Run, *, numbered: bool = False) -> str:
    settings = [f"{name} {value}" for name, value in run.execution.items()]
    if numbered or is_url(run.policy):
        settings.append(f"run {run.pk if numbered else run.completes_id or run.pk}")
    return f"{run.policy} ({', '.join(settings)})" if settings else run.policy


def row_key(run: Run) -> tuple[object, ...]:
    """An address may serve another model tomorrow, so without a label each launch of it is a row of its own."""
    launch = is_url(run.policy) and (run.completes_id or run.pk)
    return run.policy, run.checkpoint_id, json.dumps(run.execution, sort_keys=True), launch


def is_replication(run: Run) -> bool:
    return bool(run.params.get("rematch"))


def evaluations(split: str) -> QuerySet[Run]:
    """Leaves out the runs that stopped early in a member's own process, since nobody can ever finish them."""
    shelved = Checkpoint.objects.filter(archived=True)
    stopped = Run.objects.filter(tunnel__isnull=False, status__in=(Run.Status.FAILED, Run.Status.CANCELLED))
    current = Run.evaluations().filter(split=split, archived=False)
    return current.exclude(checkpoint__in=shelved).exclude(pk__in=stopped.values("pk"))


def counted(runs: QuerySet[Run]) -> list[Run]:
    """Leaves out replications: adding episodes because a test was not significant would inflate its error rate."""
    light = runs.select_related("checkpoint").defer("preflight", "checkpoint__info_json").order_by("pk")
    return [run for run in light if not is_replication(run)]


def counted_runs(benchmark: Benchmark, split: str, policies: Iterable[str]) -> list[Run]:
    # By id, or SQLite reads the wide row of each of the benchmark's runs to learn its policy.
    theirs = list(Run.objects.filter(policy__in=policies).values_list("pk", flat=True))
    runs = counted(evaluations(split).filter(benchmark=benchmark, pk__in=theirs))
    return [run for run in runs if run.fingerprint]


def superseded_among(runs: Iterable[Run]) -> set[int]:
    found = Run.objects.filter(pk__in=[run.pk for run in runs], superseded_by__archived=False)
    return set(found.values_list("pk", flat=True))


def rows_alone(runs: Sequence[Run], metrics: Sequence[str]) -> list[Row]:
    by_run = episode_results.load_by_run(run.pk for run in runs)
    replaced = superseded_among(runs)
    return [
        Row([run], by_run[run.pk], metric, superseded=run.pk in replaced)
        for run, metric in zip(runs, metrics, strict=True)
    ]


def make_rows(runs: Sequence[Run], metric: str, *, pinned: bool = False) -> list[Row]:
    """Pools the runs of each row that agree. All must share a fingerprint, and be in the order of their launch.

    Unfinished runs show only where none succeeded. Superseded ones are left out, unless the runs are `pinned`: a
    report's figures never change.
    """
    replaced = set() if pinned else superseded_among(runs)
    by_key, chosen = grouped(runs, lambda run: (row_key(run), run.perturb)), {}
    for key, group in by_key.items():
        if current := [run for run in group if run.pk not in replaced]:
            chosen[key] = [run for run in current if run.status == Run.Status.SUCCEEDED] or current[-1:]
    by_run = episode_results.load_by_run(run.pk for group in chosen.values() for run in group)
    return [
        Row(
            pool.runs,
            pool.results,
            metric,
            disagreements=pool.disagreements,
            variation=reruns.variation(pool, by_run, metric),
            held_back=place > 0,
            numbered=place > 0,
            supersedes=[run.pk for run in by_key[key] if run.pk in replaced],
        )
        for key, group in chosen.items()
        for place, pool in enumerate(reruns.pools(group, by_run, metric))
    ]


def pooling_key(run: Run) -> tuple[object, ...]:
    """Equal for the runs that share a row if they agree."""
    episodes = run.benchmark_id, run.split, is_replication(run), run.perturb
    return *episodes, fingerprints.digest(run.fingerprint), row_key(run)


def reruns_of(run: Run) -> list[Run]:
    """The counted runs that have this one's policy, settings and rules, including itself."""
    alike = counted_runs(run.benchmark, run.split, [run.policy]) if run.benchmark else []
    wanted = pooling_key(run)
    return [each for each in alike if pooling_key(each) == wanted]


def rows_around(run: Run) -> list[Row]:
    """The rows that this run and its reruns form. There is one, unless they disagree."""
    return make_rows(reruns_of(run), run.benchmark.metric) if run.benchmark else []


def contradicted_by(run: Run) -> Run | None:
    """The latest run of its policy, if their rows disagree: what the policy does now is not what this run saw."""
    same_policy = reruns_of(run)
    rows = make_rows(same_policy, run.benchmark.metric) if run.benchmark and len(same_policy) > 1 else []
    if not any(run in row.runs for row in rows):
        return None
    latest = max(rows, key=lambda row: episode_results.seniority(row.runs[-1]))
    return None if run in latest.runs else latest.runs[-1]


def by_fingerprint(runs: Iterable[Run]) -> list[list[Run]]:
    """The group with most policies comes first."""
    groups = grouped(runs, lambda run: fingerprints.digest(run.fingerprint))
    return sorted(groups.values(), key=lambda group: -len({row_key(run) for run in group}))


def scored_on(chosen: EpisodeSet, row: Row) -> Row:
    """Its figures count just these episodes. If it lacks some, or any has no value, they count all that it has."""
    if (lacking := chosen.lacking(row.results)) or not chosen or row.unvalued_count:
        return replace(row, lacking=lacking)
    return replace(
        row, results={key: row.results[key] for key in chosen.starts}, set_name=chosen.name, whole=row.results
    )


def score_alike(rows: Sequence[Row], asked: NamedSet | None = None) -> tuple[EpisodeSet, list[Row]]:
    """The rows in their order. Those that have a `set_name` are scored on the same episodes."""
    chosen = episode_sets.choose([row.results for row in rows if row.rankable], rows[0].tasks, asked)
    scored = []
    for row in rows:
        if row.unfinished:  # its episodes will not be pooled with a later run's, so it has everything still to do
            scored.append(replace(row, lacking=list(chosen.starts)))
        else:
            scored.append(row if row.held_back else scored_on(chosen, row))
    return chosen, scored


def rank(rows: Sequence[Row]) -> list[Row]:
    """Ranks the rows that are scored on the board's set, and puts the others below them.

    A row ranks behind those that are significantly better, under Holm's correction over all pairs, and its tie ends
    before those that are significantly worse. Neither end is better than that of a row with a higher value.
    """
    ranked = sorted((row for row in rows if row.set_name), key=lambda row: -(row.value or 0))
    if ranked:
        beaten, through_errors = round_robin.judge([row.results for row in ranked], ranked[0].metric)
        firsts = np.maximum.accumulate(1 + beaten.sum(1))
        lasts = np.minimum.accumulate((len(ranked) - beaten.sum(0))[::-1])[::-1]
        lower = -np.array([METRICS[row.metric].tie_key(row.value or 0) for row in ranked])  # equal values share a place
        firsts, lasts = firsts[np.searchsorted(lower, lower, "right") - 1], lasts[np.searchsorted(lower, lower, "left")]
        names = [row.name for row in ranked]
        for place, row in enumerate(ranked):
            row.rank, row.last_rank = int(firsts[place]), int(lasts[place])
            row.beaten_by = [names[rival] for rival in beaten[place].nonzero()[0].tolist()]
            row.beaten_through_errors = bool(through_errors[place])
    return sorted(rows, key=by_rank)


def _median(values: Iterable[float | None]) -> float | None:
    present = [value for value in values if value is not None]
    return descriptive.median(present) if present else None
