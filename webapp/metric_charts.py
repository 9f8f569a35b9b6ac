"""A chart for each metric that trainings have logged. A run may have thousands, each with a point for every step."""

from collections.abc import Sequence
from typing import Any

from django.db.models import Count, F, Max, Min, Sum, Value
from django.db.models.functions import Greatest, Least

from jobs.models import Run
from webapp.templatetags.display import colour

PAGE_SIZE = 12  # charts, besides those that a kind declares
_MAX_POINTS = 1000
_SUMMABLE = 1e290  # a diverged loss must not overflow a sum


def metric_charts(runs: Sequence[Run], search: str = "", limit: int = PAGE_SIZE) -> dict[str, Any]:
    """`more` counts the charts that `limit` leaves out, and `many` says whether there are enough to search in."""
    lines: dict[str, list[tuple[Run, str, Sequence[int]]]] = {}
    places: dict[str, tuple[Any, ...]] = {}
    for run in runs:
        kind = run.spec
        for name, gaps in kind.metrics(run).items():
            if title := kind.curve(name).title:
                lines.setdefault(title, []).append((run, name, gaps))
                declared = name in kind.curves
                place = (0, list(kind.curves).index(name)) if declared else (1, not gaps, "loss" not in name, name)
                places[title] = min(place, places.get(title, place))
    found = sorted((title for title in lines if search.lower() in title.lower()), key=places.__getitem__)
    shown = found[: limit + sum(places[title][0] == 0 for title in found)]
    charts = [_chart(title, lines[title]) for title in shown]
    return {"charts": charts, "more": len(found) - len(shown), "many": len(lines) > PAGE_SIZE}


def _chart(title: str, lines: Sequence[tuple[Run, str, Sequence[int]]]) -> dict[str, Any]:
    run, name, _ = lines[0]
    curve = run.spec.curve(name)
    series = [
        {"name": run.params.get("name") or run.title, "colour": colour(run), **_points(run, name)}
        for run, name, _ in lines
    ]
    lowest = min((value for each in series for value in each.get("band", [each["y"]])[0]), default=0)
    return {
        "title": title,
        "log": name.endswith("loss") and lowest > 0,  # a policy loss may be negative
        "smooth": curve.smooth,
        "percent": curve.percent,
        "unbounded": name not in run.spec.curves,
        "xTitle": run.spec.step_name,
        "gaps": sorted({step for *_, gaps in lines for step in gaps}),
        "series": series,
    }


def _points(run: Run, name: str) -> dict[str, Any]:
    """Of a long curve, each point is the mean of several, and the band spans their values, so no spike is lost."""
    points = run.metrics.filter(name=name)
    first = list(points.order_by("step").values_list("step", "value")[: _MAX_POINTS + 1])
    if len(first) <= _MAX_POINTS:
        return {"x": [step for step, _ in first], "y": [value for _, value in first]}
    span = (points.aggregate(last=Max("step"))["last"] or 0) - first[0][0]
    width = 2 ** (span // (_MAX_POINTS - 1)).bit_length()  # a power of two, so the points stay put while the run grows
    total = Sum(Least(Greatest("value", Value(-_SUMMABLE)), Value(_SUMMABLE)))
    buckets = list(
        points.values(bucket=F("step") / width)
        .annotate(last=Max("step"), total=total, count=Count("*"), low=Min("value"), high=Max("value"))
        .order_by("bucket")
    )
    return {
        "x": [each["last"] for each in buckets],
        # Rounding in the sum must not move a mean out of its band, or a constant would waver.
        "y": [min(max(each["total"] / each["count"], each["low"]), each["high"]) for each in buckets],
        "band": [[each[end] for each in buckets] for end in ("low", "high")],
    }
