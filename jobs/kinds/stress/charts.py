"""The metric against the level, for each factor. templates/stress/charts.html draws these places, in percent."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import pairwise

from jobs.kinds.stress import grid
from jobs.kinds.stress.overlays import Column
from jobs.kinds.stress.result import Outcome, Tally
from jobs.results.grouping import grouped
from jobs.results.metrics import METRICS
from jobs.results.statistics import Interval
from simulators.perturbations.factor import SHARE, Amount

_DODGE = 4.0  # between the points of several policies at one level
_MARGIN = 14.0


@dataclass(frozen=True)
class Point:
    tally: Tally
    x: float
    y: float
    whisker: Interval | None


@dataclass(frozen=True)
class Series:
    column: Column
    points: list[Point]
    segments: list[tuple[Point, Point]]
    control_y: float | None


@dataclass(frozen=True)
class Chart:
    title: str
    description: str
    levels: list[tuple[float, str]]  # each one's place and label
    rules: list[tuple[float, str]]  # likewise, for the metric's axis
    series: list[Series]


def by_factor(columns: Sequence[Column], only: Collection[str] | None = None) -> list[Chart]:
    """All share one scale. The factor with the worst weakness comes first."""
    metric, outcomes = METRICS[columns[0].result.metric], [each for one in columns for each in one.result.conditions]
    values = [
        value for one in columns for each in (one.result.control, *one.result.conditions) for value in _ends(each)
    ]
    low, high = metric.axis(values)
    axis = (low, high) if high > low else (low - 1, high + 1)
    rules = [(_height(value, axis), metric.text(value)) for value in (axis[0], sum(axis) / 2, axis[1])]
    groups = grouped(
        [each for each in outcomes if only is None or each.factor in only], lambda each: each.factor
    ).values()
    weak = {finding.perturb for one in columns for finding in one.result.weaknesses}
    worst_first = sorted(groups, key=lambda group: -max((each.drop or 0) * (each.perturb in weak) for each in group))
    return [_chart(group, columns, axis, rules) for group in worst_first]


def _chart(group: list[Outcome], columns: Sequence[Column], axis: Interval, rules: list[tuple[float, str]]) -> Chart:
    factor, levels = grid.factor_of(group[0].perturb), {each.perturb: each.level for each in group}
    if isinstance(factor, Amount):
        numbers = {"": factor.neutral} | {perturb: float(level) for perturb, level in levels.items()}
        labels = {each: _label(numbers[each], factor.unit) for each in sorted(numbers, key=numbers.__getitem__)}
    else:
        labels = {"": "control"} | {perturb: str(level) for perturb, level in levels.items()}
    places = {each: _MARGIN + (100 - 2 * _MARGIN) * place / (len(labels) - 1) for place, each in enumerate(labels)}
    series = []
    for number, column in enumerate(columns):
        own = {each.perturb: each for each in (column.result.control, *column.result.conditions)}
        shift = _DODGE * (number - (len(columns) - 1) / 2)
        points = [_point(own[each], x + shift, axis) for each, x in places.items() if each in own and _ends(own[each])]
        control_y = next((point.y for point in points if not point.tally.perturb), None)
        series.append(Series(column, points, list(pairwise(points)) if isinstance(factor, Amount) else [], control_y))
    title, description = (factor.title, factor.description) if factor else (group[0].factor, "")
    return Chart(title, description, [(places[each], label) for each, label in labels.items()], rules, series)


def _label(level: float, unit: str) -> str:
    """A long unit is left to the factor's description."""
    if unit == SHARE:
        return f"{100 * level:g}%"
    return f"{level:g}" + {1: unit, 2: f" {unit}"}.get(len(unit), "")


def _point(tally: Tally, x: float, axis: Interval) -> Point:
    y, *whisker = (_height(value, axis) for value in _ends(tally))
    return Point(tally, round(x, 1), y, (whisker[0], whisker[1]) if whisker else None)


def _ends(tally: Tally) -> list[float]:
    """Its value, and around that the interval of its drop, which so reaches the control's value unless significant."""
    if tally.value is None:
        return []
    if not isinstance(tally, Outcome) or tally.drop is None or tally.interval is None:
        return [tally.value]
    return [tally.value, *(tally.value + tally.drop - end for end in tally.interval)]


def _height(value: float, axis: Interval) -> float:
    return round(100 * (1 - min(max((value - axis[0]) / (axis[1] - axis[0]), 0), 1)), 1)
