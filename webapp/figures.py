"""Series for static/js/charts.js, which draws them."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from jobs.models import Run
from jobs.results import comparison, reruns, validation
from jobs.results.grouping import grouped
from jobs.results.leaderboard import Row
from jobs.results.metrics import METRICS
from webapp.metric_charts import metric_charts
from webapp.templatetags.display import colour

Chart = dict[str, Any]


def training_charts(runs: Sequence[Run], search: str, limit: int) -> dict[str, Any]:
    """A chart per metric and per validation benchmark, with a line per run."""
    charts: dict[str, Chart] = {}
    live = any(run.active for run in runs)
    for run in runs:
        candidates, unit = validation.candidates(run), run.spec.step_name
        live = live or any(each.pending for each in candidates)
        for subject, points in validation.curves(candidates).items():
            title = subject if unit == "step" else f"{subject}, by {unit}"
            scale = _scale(points[0].row.metric)
            chart = charts.setdefault(title, {"title": title, **scale, "xTitle": unit, "series": []})
            chart["series"] += _validation_series(run, points)
    logged = metric_charts(runs, search, limit)
    validated = [chart for title, chart in charts.items() if search.lower() in title.lower()]
    return logged | {"charts": validated + logged["charts"], "live": live}


def delay_charts(runs: Sequence[Run]) -> dict[str, Any]:
    """The result against the delay: a chart per execution horizon, with a line per policy and inference mode."""
    lines: dict[str, dict[str, list[Row]]] = defaultdict(lambda: defaultdict(list))
    for run in runs:
        if run.status == Run.Status.SUCCEEDED and run.fingerprint:
            (row,) = comparison.rows_of([run])
            settings = [
                f"{value}".replace("_", " ") if name == "mode" else f"{name} {value}"
                for name, value in run.execution.items()
                if name != "execute"
            ]
            title = f"{row.metric.capitalize()} on {run.benchmark}, executing {run.params.get('execute') or 'as usual'}"
            lines[title][", ".join([run.policy, *settings])].append(row)
    charts = [_delay_chart(title, named) for title, named in lines.items()]
    return {"charts": charts, "live": any(run.active for run in runs)}


def _scale(metric: str) -> Chart:
    return {"percent": True} if METRICS[metric].bounded else {"unbounded": True}


def _validation_series(run: Run, points: Sequence[validation.Point]) -> list[dict[str, Any]]:
    """Uploads and policies in the training's process may differ, as an EMA does, so each kind has its own line.

    A line passes through the latest checkpoint of each step, and the others stand beside it.
    """
    name, kinds, series = run.params.get("name") or run.title, grouped(points, lambda point: point.has_weights), []
    for has_weights in sorted(kinds, reverse=True):
        line = {point.step: point for point in kinds[has_weights]}
        style: dict[str, Any] = {"name": name}
        if len(kinds) > 1:
            style = {"name": f"{name}, uploaded"} if has_weights else {"name": f"{name}, in its process", "dash": "dot"}
        series.append(style | _validated(run, list(line.values())))
        others = [point for point in kinds[has_weights] if point is not line[point.step]]
        series += [{"name": point.row.policy, "aside": True} | _validated(run, [point]) for point in others]
    return series


def _validated(run: Run, points: Sequence[validation.Point]) -> dict[str, Any]:
    return {
        "colour": colour(run),
        "x": [point.step for point in points],
        "y": [point.value for point in points],
        "intervals": [point.row.interval for point in points],
        "counts": [point.row.episode_count for point in points],
        "best": next((place for place, point in enumerate(points) if point.best), None),
    }


def _delay_chart(title: str, named: dict[str, list[Row]]) -> Chart:
    rows = [row for line in named.values() for row in line]
    series = [_delay_line(name, line) for name, line in named.items()]
    chart = {"title": title, **_scale(rows[0].metric), "xTitle": "delay, steps", "series": series}
    if left_out := [row.run for row in rows if row.unvalued_count]:
        chart["note"] = f"Left out for errors: {reruns.named(left_out)}"
    return chart


def _delay_line(name: str, rows: list[Row]) -> dict[str, Any]:
    rows = sorted(rows, key=lambda row: row.run.fingerprint["delay"])
    return {
        "name": name,
        "colour": colour(rows[0].run),
        "dash": "dot" if "mode" in rows[0].run.execution else None,
        "x": [row.run.fingerprint["delay"] for row in rows],
        "y": [None if row.unvalued_count else row.value for row in rows],
        "intervals": [None if row.unvalued_count else row.interval for row in rows],
        "counts": [row.episode_count for row in rows],
    }
