"""A policy's results episode by episode, and the paired comparison of two such sets."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any, NamedTuple

import numpy as np
from django.db.models import Case, Exists, F, FloatField, OuterRef, Q, QuerySet, Sum, When
from django.db.models.functions import Cast
from django.db.models.lookups import Exact

from jobs.models import Episode, Run
from jobs.results import statistics
from jobs.results.metrics import METRICS
from jobs.results.statistics import Interval

ResultKey = tuple[str, str, int | None, int]  # task, split, seed, index


class Result(NamedTuple):
    id: int  # of the episode
    outcome: str
    score: float | None
    steps: int
    start_hash: str
    solved_at_reset: bool
    inference_ms: float | None
    action_change: float | None
    out_of_bounds: int = 0  # steps
    total_reward: float | None = None


Results = Mapping[ResultKey, Result]


def load_by_run(run_ids: Iterable[int]) -> dict[int, dict[ResultKey, Result]]:
    found: dict[int, dict[ResultKey, Result]] = defaultdict(dict)
    episodes = Episode.objects.filter(run_id__in=list(run_ids), sample=0).order_by()
    columns = episodes.values_list("run_id", "task", "split", "seed", "index", *Result._fields)
    once = dict[Any, Any]().setdefault  # rows repeat each other's keys and hashes, which would double the memory
    for run_id, task, split, seed, index, pk, outcome, score, steps, start, *rest in columns.iterator(5000):
        key = task, split, seed, index
        found[run_id][once(key, key)] = Result(pk, once(outcome, outcome), score, steps, once(start, start), *rest)
    return found


def seniority(run: Run) -> tuple[datetime, int]:
    """Orders runs by their first success, so that one that fails and is retried later displaces nothing."""
    return run.succeeded_at or run.created_at, run.pk


def pool(runs_in_order: Iterable[Results]) -> dict[ResultKey, Result]:
    """Each episode counts with its first result, so rerunning until lucky gains nothing. Only errors are replaced."""
    pooled: dict[ResultKey, Result] = {}
    for results in runs_in_order:
        for key, result in results.items():
            if key not in pooled or pooled[key].outcome == "error":
                pooled[key] = result
    return pooled


def pooled_episodes(run_ids: Sequence[int]) -> Q:
    """The episodes that `pool` keeps of these runs, as a filter."""
    if len(run_ids) == 1:
        return Q(run=run_ids[0], sample=0)
    runs = sorted(Run.objects.filter(pk__in=run_ids).only("succeeded_at", "created_at"), key=seniority)
    own, outer = (
        Case(*(When(Exact(column, run.pk), then=place) for place, run in enumerate(runs)), default=0)
        for column in (F("run"), OuterRef("run"))
    )
    repeats = Episode.objects.alias(place=own).filter(
        run__in=run_ids, sample=0, **{name: OuterRef(name) for name in ("task", "split", "seed", "index")}
    )
    first = ~Exists(repeats.filter(place__lt=outer).exclude(outcome="error"))
    replaced = Q(outcome="error") & Exists(repeats.filter(place__gt=outer))
    return Q(run__in=run_ids, sample=0) & first & ~replaced


def out_of_bounds(run: int | OuterRef) -> QuerySet[Any]:
    """The share of a run's actions that lay far outside the action space, as one row, or none without steps."""
    by_run = Episode.objects.filter(run=run, steps__gt=0).order_by("run_id").values("run_id")
    return by_run.annotate(share=Cast(Sum("out_of_bounds"), FloatField()) / Sum("steps")).values_list(
        "share", flat=True
    )


def values_of(results: Iterable[Result], metric: str) -> np.ndarray:
    """The values of those that have one."""
    values = np.array(list(map(METRICS[metric].value, results)))
    return values[~np.isnan(values)]


def estimate(results: Iterable[Result], metric: str) -> tuple[float | None, Interval | None, int]:
    """The metric's mean, its 95% interval, and the number of episodes that they are over."""
    if not len(values := values_of(results, metric)):
        return None, None, 0
    return METRICS[metric].mean(values), METRICS[metric].interval(values), len(values)


@dataclass(frozen=True)
class Pairing:
    """A against B on the episodes that both have."""

    keys: list[ResultKey]
    won_by_a: list[ResultKey]  # A did better, and B had no error
    won_by_b: list[ResultKey]
    errors_a: int
    errors_b: int
    difference: float | None  # mean of A − B, with errors worth nothing
    interval: Interval | None
    lead: float  # the mean of the differences that are tested: the leader's, without its rival's errors
    mean_square: float  # of those differences
    leader: int  # 1 for A, −1 for B, 0 for neither, before any test
    p_value: float
    p_value_if_errors_failed: float  # had every error been a plain failure

    @property
    def pairs(self) -> int:
        return len(self.keys)


def stronger_case(differences: np.ndarray, error_a: np.ndarray, error_b: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The differences to test, and their leader: 1 for A, −1 for B, 0 for neither. The last axis is episodes.

    An error counts against its own policy and never as the rival's win. So the case for A counts A's errors as
    losses, and takes nothing from B's. Likewise for B. At most one case can be positive.
    """
    for_a = np.where(error_b, np.minimum(differences, 0), differences)
    for_b = np.where(error_a, np.minimum(-differences, 0), -differences)
    sum_a, sum_b = for_a.sum(-1), for_b.sum(-1)
    return np.where((sum_a >= sum_b)[..., None], for_a, for_b), np.select([sum_a > 0, sum_b > 0], [1, -1])


def pair_up(a: Results, b: Results, metric: str) -> Pairing:
    """Pairs nothing if an episode has no value. Leaving it out would favour a policy that crashes when losing."""
    rules = METRICS[metric]
    keys = [key for key in a if key in b and same_start(a[key], b[key])]
    if not all(rules.has_value(result) for side in (a, b) for result in side.values()):
        errors_a, errors_b = (sum(result.outcome == "error" for result in side.values()) for side in (a, b))
        return Pairing([], [], [], errors_a, errors_b, None, None, 0.0, 0.0, 0, 1.0, 1.0)
    if not keys:
        return Pairing([], [], [], 0, 0, None, None, 0.0, 0.0, 0, 1.0, 1.0)
    differences = np.array([rules.value(a[key]) - rules.value(b[key]) for key in keys])
    error_a, error_b = (np.array([side[key].outcome == "error" for key in keys]) for side in (a, b))
    case, leader = stronger_case(differences, error_a, error_b)
    p_value = rules.paired_test(case) if leader else 1.0
    return Pairing(
        keys=keys,
        won_by_a=[key for key, gain in zip(keys, differences * ~error_b, strict=True) if gain > 0],
        won_by_b=[key for key, gain in zip(keys, -differences * ~error_a, strict=True) if gain > 0],
        errors_a=int(error_a.sum()),
        errors_b=int(error_b.sum()),
        difference=rules.mean(differences),
        interval=rules.paired_interval(differences),
        lead=max(0.0, float(case.mean())),
        mean_square=float(np.mean(case**2)),
        leader=int(leader),
        p_value=p_value,
        p_value_if_errors_failed=rules.paired_test(differences) if error_a.any() or error_b.any() else p_value,
    )


class Judgement(NamedTuple):
    p_value: float  # after Holm's correction
    inconclusive: int  # 1 for A, −1 for B: unbeaten only because its errors are no win for its rival. Else 0


def judge(pairings: Sequence[Pairing]) -> list[Judgement]:
    """Applies Holm's correction over the pairings that have episodes."""
    tested = {place: pairing for place, pairing in enumerate(pairings) if pairing.pairs}
    both = np.reshape([(each.p_value, each.p_value_if_errors_failed) for each in tested.values()], (-1, 2))
    found = [Judgement(1.0, 0)] * len(pairings)
    for (place, pairing), p_value, hinges in zip(tested.items(), *corrected(*both.T), strict=True):
        found[place] = Judgement(float(p_value), (1 if (pairing.difference or 0) < 0 else -1) if hinges else 0)
    return found


def corrected(p_values: np.ndarray, if_failed: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The p-values after Holm's correction, and which pairs would be significant if errors counted as failures."""
    adjusted = statistics.holm(p_values)
    significant_if_failed = statistics.holm(if_failed) < statistics.ALPHA
    return adjusted, significant_if_failed & (adjusted >= statistics.ALPHA) & (if_failed < p_values)


def same_start(a: Result, b: Result) -> bool:
    """An episode whose reset failed has no hash of its initial state, so it matches by its key alone."""
    return a.start_hash == b.start_hash or not a.start_hash or not b.start_hash
