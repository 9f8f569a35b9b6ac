"""Maps of where each task's object started, seen from above."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from html import escape
from typing import NamedTuple

from django.db.models import QuerySet
from django.urls import reverse
from django.utils.safestring import mark_safe

from jobs.models import Episode
from jobs.results import rounding
from jobs.results.grouping import grouped

MOST_PER_TASK, MOST_IN_ALL = 300, 1000
_LEAST_PER_TASK = 20
_LEAST_SPREAD = 0.001  # m; below this, an object has one starting place
_SIDE = 100  # of the drawing, in the units of its viewBox
_SHAPES = {  # in the order of drawing, so that no success hides a failure
    "success": "m-2 0a2 2 0 1 0 4 0a2 2 0 1 0-4 0",
    "error": "m0-2.6l2.4 4.4h-4.8z",
    "failure": "m-2-2l4 4m0-4l-4 4",
}


class _Start(NamedTuple):
    task: str
    id: int
    number: int
    outcome: str
    cause: str
    place: list[float]  # x and y, in metres


@dataclass(frozen=True)
class StartMap:
    task: str
    shown: int
    episodes: int
    marks: str  # SVG
    x_ends: tuple[str, str]  # m
    y_ends: tuple[str, str]


def build(episodes: QuerySet[Episode], counts: Mapping[str, int]) -> tuple[list[StartMap], list[str]]:
    """The maps of the tasks in `counts`, and the tasks whose object always starts in one place.

    A large task shows its first episodes. An episode's number fixes its start at random, whatever its outcome, so
    those are a fair sample.
    """
    most = min(MOST_PER_TASK, max(_LEAST_PER_TASK, MOST_IN_ALL // max(1, len(counts))))
    columns = episodes.order_by("index").values_list("task", "pk", "index", "outcome", "cause", "object_start")
    parts = [columns.filter(task=task)[:most] for task, count in counts.items() if count > most]
    parts.append(columns.filter(task__in=[task for task, count in counts.items() if count <= most]).order_by())
    starts = (_Start._make(row) for part in parts for row in part)
    by_task = grouped((each for each in starts if each.place and each.outcome in _SHAPES), lambda each: each.task)
    maps = {task: _drawn(by_task[task], count) for task, count in counts.items() if len(by_task[task]) > 1}
    return [each for each in maps.values() if each], [task for task, each in maps.items() if not each]


def _drawn(starts: Sequence[_Start], episodes: int) -> StartMap | None:
    """Both axes have one scale."""
    axes = [[start.place[axis] for start in starts] for axis in (0, 1)]
    spread = max(max(values) - min(values) for values in axes)
    if not _LEAST_SPREAD <= spread < math.inf:
        return None
    side = 1.15 * spread
    left, bottom = ((min(values) + max(values) - side) / 2 for values in axes)
    address = reverse("episodes")

    def mark(start: _Start) -> str:
        """Without a template or `rounding`, which would take most of the page's time."""
        x, y = start.place
        at = f"M{_SIDE * (x - left) / side:.1f} {_SIDE * (1 - (y - bottom) / side):.1f}"
        place = f"x = {x:z.3f} m, y = {y:z.3f} m".replace("-", "−")
        return (
            f'<a href="{address}{start.id}/" class="{start.outcome}" tabindex="-1">'
            f"<title>#{start.number}: {escape(start.cause or start.outcome)}, from {place}</title>"
            f'<path d="{at}{_SHAPES[start.outcome]}"/><path class="target" d="{at}h0"/></a>'
        )

    def metres(value: float) -> str:
        return str(rounding.fixed(value, 2 if side >= 0.1 else 3)).replace("-", "−")

    marks = mark_safe("".join(mark(start) for outcome in _SHAPES for start in starts if start.outcome == outcome))
    x_ends, y_ends = ((metres(low), metres(low + side)) for low in (left, bottom))
    return StartMap(starts[0].task, len(starts), episodes, marks, x_ends, y_ends)
