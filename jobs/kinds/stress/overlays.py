"""Which stress tests can be shown together, and what is shown of one that has not finished."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from django.db.models import Avg, Count, Q

from jobs.kinds.stress import grid
from jobs.kinds.stress.planning import conditions_of
from jobs.kinds.stress.result import Outcome, StressResult, Tally, result_of
from jobs.models import Run
from jobs.results import fingerprints, leaderboard, metrics

MOST_AT_ONCE = 6
_MOST_RIVALS = 30


@dataclass(frozen=True)
class Column:
    """One stress test among those that are shown."""

    run: Run
    name: str
    result: StressResult
    colour: str = ""  # where it cannot keep its policy's


def columns_of(runs: Sequence[Run], names: Sequence[str] = ()) -> list[Column]:
    """For runs that have succeeded. No two get one name."""
    names = names or [leaderboard.row_name(run) for run in runs]
    uses = Counter(names)
    return [
        Column(run, name if uses[name] == 1 else f"{name} (run {run.pk})", result)
        for run, name in zip(runs, names, strict=True)
        if (result := result_of(run))
    ]


def difference(run: Run, other: Run) -> str:
    """What makes the results of `run` unlike the other's, or nothing."""
    if run.benchmark_id != other.benchmark_id:
        return f"the benchmark {run.benchmark}, not {other.benchmark}"
    for name in ("split", "seed", "episodes"):
        if run.params[name] != other.params[name]:
            return f"{name} {run.params[name]}, not {other.params[name]}"
    return "; ".join(fingerprints.differences(run.fingerprint, other.fingerprint))


def obstacle(runs: Sequence[Run]) -> str | None:
    """Why these cannot be overlaid."""
    if not 2 <= len(runs) <= MOST_AT_ONCE:
        return f"Choose from 2 to {MOST_AT_ONCE} stress tests to overlay, not {len(runs)}."
    for run in runs:
        if not run.spec.stresses or run.status != Run.Status.SUCCEEDED:
            return f"Only finished stress tests can be overlaid, and run {run.pk} is not one."
    for run in runs[1:]:
        if unlike := difference(run, runs[0]):
            return f"Run {run.pk} cannot be overlaid on run {runs[0].pk}: it has {unlike}."
        if not any({*conditions_of(run)} & {*conditions_of(other)} for other in runs if other != run):
            return f"Run {run.pk} shares no condition with the others."
    return None


def rivals_of(run: Run) -> list[Run]:
    """The latest other stress tests that can be overlaid on it."""
    alike = Run.stress_tests().filter(benchmark=run.benchmark, split=run.split, archived=False).exclude(pk=run.pk)
    latest = alike.filter(status=Run.Status.SUCCEEDED).select_related("benchmark", "checkpoint").order_by("-pk")
    lean = latest.defer("preflight", "result", "checkpoint__info_json")
    return [other for other in lean[:_MOST_RIVALS] if obstacle([run, other]) is None]


def earlier_of(run: Run) -> Run | None:
    """The stress test that it was launched beside, once the two can be overlaid."""
    earlier = Run.stress_tests().filter(pk=run.params["beside"]).first() if run.params.get("beside") else None
    return earlier if earlier and obstacle([earlier, run]) is None else None


def so_far(run: Run) -> StressResult:
    """Counts without tests, since the episodes that end first are no fair sample."""
    metric, counted = metrics.name_for(run), ~Q(outcome="error")
    means = {} if (column := metrics.METRICS[metric].column) is None else {"value": Avg(column, filter=counted)}
    rows = run.episodes.values("perturb").annotate(
        episodes=Count("*"),
        successes=Count("outcome", filter=Q(outcome="success")),
        errors=Count("outcome", filter=Q(outcome="error")),
        **means,
    )
    found: dict[str, dict[str, Any]] = {row["perturb"]: dict(row) for row in rows.order_by()}
    for row in found.values():
        row.setdefault("value", row["successes"] / count if (count := row["episodes"] - row["errors"]) else None)
    conditions = [
        Outcome(**found.get(perturb, {"perturb": perturb}), factor=factor, level=level)
        for perturb in conditions_of(run)
        for factor, level in [grid.factor_and_level(perturb)]
    ]
    totals = {name: sum(row[name] for row in found.values()) for name in ("episodes", "errors")}
    return StressResult(metric=metric, control=Tally(**found.get("", {})), conditions=conditions, **totals)
