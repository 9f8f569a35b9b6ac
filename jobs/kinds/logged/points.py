"""Stores the values that a training logs. Steps that are done again replace what was logged for them before."""

from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Literal, TypedDict

from django.db.models import Max
from pydantic import Field, StrictInt

from jobs.models import LoggedAttempt, LoggedTraining, MetricPoint
from jobs.params import Params
from rollyard.training.protocol import MAX_METRIC_NAME, MAX_METRICS, MAX_STEP

_MOST_GAPS = 20
_MetricName = Annotated[str, Field(min_length=1, max_length=MAX_METRIC_NAME, pattern=r"^[^\x00-\x1f]+$")]
_Value = float | Literal["nan", "inf", "-inf"]


class Row(Params):
    step: Annotated[StrictInt, Field(ge=0, le=MAX_STEP)] | None = Field(
        None, description="Without it, the latest step, or the next if one of these metrics has a value there."
    )
    values: dict[_MetricName, _Value]
    restart: bool = Field(False, description="These metrics are taken up again here, as by a new attempt.")


class Series(TypedDict):
    """What is known of one metric without reading its points."""

    count: int  # a step that one attempt logs twice counts twice
    step: int  # the highest
    value: _Value  # at that step
    gaps: list[int]  # the first few steps at which it was NaN or infinite, and so has no point


class PointWriter:
    """Changes `training` and `attempt`, which the caller saves after `flush`."""

    def __init__(self, training: LoggedTraining, attempt: LoggedAttempt) -> None:
        self._training, self._attempt = training, attempt
        self._series: dict[str, Series] = training.series
        self._points = MetricPoint.objects.filter(run=training.pk)
        self._pending: dict[tuple[str, int], _Value] = {}
        self.overflowed = False

    def add(self, row: Row) -> None:
        step = self._next_step(row.values) if row.step is None else row.step
        first_steps = self._attempt.first_steps
        beginning = [name for name in row.values if row.restart or self._begins(name, step)]
        self._take_up_again([name for name in beginning if name in self._series], step)
        self._store(row.values, step)
        first_steps |= {name: step for name in beginning if name in self._series}
        self._training.step = step

    def add_earlier(self, rows: Iterable[Row]) -> None:
        """For an attempt that a later one has replaced. Only steps before those that were done again still count."""
        later = self._training.attempts.filter(started_at__gt=self._attempt.started_at)
        resumed = [(each.first_steps, max(each.first_steps.values())) for each in later if each.first_steps]
        for row in rows:
            if (step := row.step) is not None:
                kept = [name for name in row.values if all(step < own.get(name, rest) for own, rest in resumed)]
                self._store({name: row.values[name] for name in kept}, step)

    def flush(self) -> None:
        finite = {key: value for key, value in self._pending.items() if not isinstance(value, str)}
        run = self._training.pk
        MetricPoint.objects.bulk_create(
            [MetricPoint(run_id=run, name=name, step=step, value=value) for (name, step), value in finite.items()],
            update_conflicts=True,
            update_fields=["value"],
            unique_fields=["run", "name", "step"],
        )
        self._pending.clear()

    def _begins(self, name: str, step: int) -> bool:
        """Scripts log a baseline at step 0 even when they resume, so only the next value shows where they go on."""
        is_baseline = step == 0 and name in self._series and self._series[name]["step"] > 0
        return name not in self._attempt.first_steps and not is_baseline

    def _next_step(self, names: Iterable[str]) -> int:
        if (step := self._training.step) is None:
            return 0
        return step + 1 if any(self._series[name]["step"] >= step for name in names if name in self._series) else step

    def _store(self, values: Mapping[str, _Value], step: int) -> None:
        for name, value in values.items():
            if name not in self._series and len(self._series) >= MAX_METRICS:
                self.overflowed = True
                continue
            series = self._series.setdefault(name, {"count": 0, "step": step, "value": value, "gaps": []})
            series["count"] += 1
            if step >= series["step"]:
                series["step"], series["value"] = step, value
            if isinstance(value, str):
                series["gaps"] = sorted({*series["gaps"], step})[:_MOST_GAPS]
            elif step in series["gaps"]:
                series["gaps"].remove(step)
            self._pending[name, step] = value

    def _take_up_again(self, names: list[str], step: int) -> None:
        """Metrics may count different things, such as steps and epochs, so each is cut where it is taken up.

        The main one also cuts those that end where it does. Some of them are logged rarely, or never again.
        """
        if not (repeated := [name for name in names if self._series[name]["step"] >= step]):
            return
        self.flush()
        main = max(self._series, key=lambda name: self._series[name]["count"])
        if main in repeated:
            last, count = self._series[main]["step"], self._series[main]["count"]
            end = last + last / max(1, count - 1) + 1  # one of its intervals further
            for name, series in list(self._series.items()):
                if name not in names and name not in self._attempt.first_steps and step < series["step"] <= end:
                    self._cut(name, step + 1)
        for name in repeated:
            self._cut(name, step)

    def _cut(self, name: str, step: int) -> None:
        points = self._points.filter(name=name)
        points.filter(step__gte=step).delete()
        gaps = [gap for gap in self._series.pop(name)["gaps"] if gap < step]
        if (last := points.aggregate(step=Max("step"))["step"]) is not None:
            value = points.get(step=last).value
            self._series[name] = {"count": points.count(), "step": last, "value": value, "gaps": gaps}
        elif gaps:
            self._series[name] = {"count": len(gaps), "step": gaps[-1], "value": "nan", "gaps": gaps}


def headline(series: Mapping[str, Series], count: int = 3) -> list[dict[str, Any]]:
    """The latest values of a few metrics: losses before others, and short names before long ones."""
    names = sorted(series, key=lambda name: ("loss" not in name.lower(), len(name), name))
    latest = {name: series[name]["value"] for name in names[:count]}
    return [{"name": name, "value": value, "finite": not isinstance(value, str)} for name, value in latest.items()]
