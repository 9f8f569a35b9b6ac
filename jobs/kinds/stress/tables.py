"""Stress tests as tables, for reports and overlays: a row for each condition, and a column for each test."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from jobs.kinds.stress import overlays
from jobs.kinds.stress.overlays import Column
from jobs.kinds.stress.result import Outcome, Tally
from jobs.models import Report, Run
from jobs.results import leaks, platforms, rules
from jobs.results.metrics import METRICS

CONTROL = "control"
_NOTE = (
    "In brackets are the drop from the control on paired episodes, and its 95% interval, "
    "corrected for the number of conditions in that test. * marks an interval that leaves out 0."
)


class Cell(NamedTuple):
    run: Run
    tally: Tally | None = None
    figure: str = "–"
    remark: str = ""

    def __str__(self) -> str:
        return f"{self.figure} ({self.remark})" if self.remark else self.figure


@dataclass(frozen=True)
class StressTable:
    columns: list[Column]

    @property
    def title(self) -> str:
        run = self.columns[0].run
        said = [] if run.split == "test" else [run.split]
        said += [*([f"seed {run.params['seed']}"] if run.params["seed"] else []), *rules.of_runs([run]).values()]
        return "; ".join([f"Stress test on {run.benchmark}", *said])

    @property
    def heading(self) -> str:
        result = self.columns[0].result
        return f"{self.title} ({METRICS[result.metric].unit}, n={result.control.episodes})"

    @property
    def rows(self) -> list[tuple[str, list[Cell]]]:
        own = [{each.perturb: each for each in (one.result.control, *one.result.conditions)} for one in self.columns]
        return [
            (
                perturb or CONTROL,
                [_cell(column, each.get(perturb)) for column, each in zip(self.columns, own, strict=True)],
            )
            for perturb in dict.fromkeys(perturb for each in own for perturb in each)
        ]

    @property
    def notes(self) -> list[str]:
        notes = [_NOTE]
        if any(column.result.errors for column in self.columns):
            notes.append("Episodes that ended in an error are left out, and so are their pairs.")
        notes += [f"{column.name} {caveat}." for column in self.columns for caveat in _caveats(column.run)]
        mixed = platforms.mixed_renderers((each.name, platforms.renderers_of([each.run])) for each in self.columns)
        return [*notes, mixed] if mixed else notes

    def as_text(self) -> list[list[str]]:
        body = ([name, *map(str, cells)] for name, cells in self.rows)
        return [["Condition", *(column.name for column in self.columns)], *body]

    def as_numbers(self) -> list[dict[str, object]]:
        """One line per cell, unrounded, under the headings of a report's CSV and a few more."""
        return [
            {
                "method": column.name,
                "suite": self.title,
                "metric": column.result.metric,
                "mean": tally.value,
                "flags": f"errors left out: {tally.errors}" if tally.errors else "",
                "runs": str(column.run.pk),
                "episodes": tally.counted,
                "perturb": tally.perturb or CONTROL,
                **dict(zip(("drop", "drop_low", "drop_high", "p_value"), _test_of(tally), strict=True)),
            }
            for column in self.columns
            for tally in (column.result.control, *column.result.conditions)
        ]


def of_report(report: Report) -> list[StressTable]:
    """Unlike tests never share a table."""
    entries = report.entries.filter(run__in=Run.stress_tests()).select_related("run__checkpoint", "run__benchmark")
    groups: list[dict[Run, str]] = []
    for entry in entries.order_by("run_id"):
        alike = next((each for each in groups if not overlays.difference(entry.run, next(iter(each)))), None)
        if alike is None:
            groups.append(alike := {})
        alike[entry.run] = entry.method
    return [StressTable(overlays.columns_of([*each], [*each.values()])) for each in groups]


def _caveats(run: Run) -> list[str]:
    """Each follows the name of its policy."""
    found = ["reads the simulator's own state"] if run.privileged else []
    if run.waived:
        found.append(f"ran with these preflight checks waived: {', '.join(run.waived)}")
    tasks, indices = run.fingerprint.get("tasks", []), range(run.params["episodes"])
    keys = [(task, run.split, run.params["seed"], index) for task in tasks for index in indices]
    if count := leaks.trained_on([run], keys):
        found.append(f"was trained on {count} of these initial states")
    return found


def _test_of(tally: Tally) -> Sequence[float | None]:
    if not isinstance(tally, Outcome):
        return [None] * 4
    return [tally.drop, *(tally.interval or (None, None)), tally.p_value]


def _cell(column: Column, tally: Tally | None) -> Cell:
    if tally is None:
        return Cell(column.run)
    metric, remarks = METRICS[column.result.metric], []
    figure = "–" if tally.value is None else metric.figure(tally.value)
    if isinstance(tally, Outcome) and tally.drop is not None:
        drop, *ends = (metric.amount(each).replace("-", "−") for each in (tally.drop, *(tally.interval or ())))
        remarks += [f"drop {drop}", " to ".join(ends)]
        figure += "*" if tally.significant else ""
    if tally.errors:
        remarks.append(f"errors: {tally.errors}")
    return Cell(column.run, tally, figure, "; ".join(filter(None, remarks)))
