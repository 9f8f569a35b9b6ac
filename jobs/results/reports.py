"""Saved reports: methods as rows, suites as columns, mean and spread over training seeds."""

import json
import os
import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from django.db import transaction

from jobs.errors import BadParameters, Refused
from jobs.kinds.train import BOOKKEEPING
from jobs.models import Report, ReportEntry, Run
from jobs.params import Line, Params, validate
from jobs.results import fingerprints, leaderboard, leaks, scenes
from jobs.results.leaderboard import Row

TRAINED_MARK, SELECTED_MARK = "†", "‡"
METHOD_NOTE = "Mean ± sample standard deviation over training seeds."


@dataclass
class Column:
    title: str
    metric: str
    suite: int | None = None  # the benchmark's id, if the column holds its test scenes


@dataclass
class Cell:
    metric: str
    by_seed: dict[object, float]
    rows: list[Row] = field(default_factory=list)
    marks: str = ""

    @property
    def values(self) -> list[float]:
        return list(self.by_seed.values())

    @property
    def mean(self) -> float:
        return statistics.fmean(self.values)

    @property
    def deviation(self) -> float | None:
        return statistics.stdev(self.values) if len(self.values) > 1 else None

    @property
    def text(self) -> str:
        scale, digits = (100, 1) if self.metric == scenes.SUCCESS else (1, 3)
        spread = "" if self.deviation is None else f" ± {scale * self.deviation:.{digits}f}"
        return f"{scale * self.mean:.{digits}f}{spread}{self.marks}"


@dataclass
class Method:
    name: str
    seeds: int
    cells: list[Cell | None]  # by column


@dataclass
class Table:
    columns: list[Column]
    methods: list[Method]
    flags: list[str]
    notes: list[str]

    def as_text(self) -> list[list[str]]:
        titles = [f"{column.title} ({'%' if column.metric == scenes.SUCCESS else 'score'})" for column in self.columns]
        body = [
            [each.name, str(each.seeds), *(cell.text if cell else "–" for cell in each.cells)] for each in self.methods
        ]
        return [["Method", "Seeds", *titles], *body]

    def as_numbers(self) -> list[list[object]]:
        """One line per cell, unrounded."""
        lines: list[list[object]] = [["method", "suite", "metric", "mean", "deviation", "seeds", "flags", "runs"]]
        words = {TRAINED_MARK: "trained on these scenes", SELECTED_MARK: "selected on these scenes"}
        for method in self.methods:
            for column, cell in zip(self.columns, method.cells, strict=True):
                if cell is not None:
                    runs = " ".join(str(run.pk) for row in cell.rows for run in row.runs)
                    flags = "; ".join(words[mark] for mark in cell.marks)
                    numbers = [cell.mean, cell.deviation, len(cell.values)]
                    lines.append([method.name, column.title, column.metric, *numbers, flags, runs])
        return lines


class _Names(Params):
    name: Line
    methods: list[Line]


def suggest_methods(runs: Sequence[Run]) -> dict[str, list[Run]]:
    """Checkpoints whose training differed only in its seed are one method."""
    grouped: dict[object, list[Run]] = defaultdict(list)
    for run in runs:
        if run.status != Run.Status.SUCCEEDED or run.kind != "evaluate":
            raise Refused(f"A report takes finished evaluations only, and run {run.pk} is not one.")
        grouped[_recipe(run)].append(run)
    methods: dict[str, list[Run]] = {}
    for members in grouped.values():
        names = sorted({leaderboard.row_name(run) for run in members})
        stem = os.path.commonprefix(names).removesuffix("seed").removesuffix("-s").rstrip(" -_.")  # noqa: RUF071 (names)
        name = names[0] if len(names) == 1 or not stem or stem in methods else stem
        methods[name if name not in methods else f"{name} (run {members[0].pk})"] = members
    return methods


@transaction.atomic
def save(name: str, methods: Sequence[tuple[str, Sequence[Run]]]) -> Report:
    """Groups of runs that are given one method's name become one row."""
    names = validate(_Names, {"name": name, "methods": [method for method, _ in methods]})
    if not methods:
        raise BadParameters({"methods": "A report needs at least one run."})
    report = Report.objects.create(name=names.name)
    ReportEntry.objects.bulk_create(
        ReportEntry(report=report, run=run, method=method)
        for method, (_, runs) in zip(names.methods, methods, strict=True)
        for run in runs
    )
    return report


def build(report: Report) -> Table:
    entries = list(report.entries.select_related("run__checkpoint", "run__benchmark").order_by("run_id"))
    reported = {entry.run.policy for entry in entries}
    # Unlike results never share a column.
    by_column: dict[object, dict[str, list[Run]]] = defaultdict(lambda: defaultdict(list))
    for entry in entries:
        run = entry.run
        scenes_played = run.split, leaderboard.is_rematch(run)
        by_column[run.benchmark_id, scenes_played, fingerprints.digest(run.fingerprint)][entry.method].append(run)
    table = Table(_columns([next(iter(runs.values()))[0] for runs in by_column.values()]), [], [], [METHOD_NOTE])
    for name in dict.fromkeys(entry.method for entry in entries):
        cells = [
            _cell(leaderboard.make_rows(runs[name], column.metric), column, reported, table.flags)
            if name in runs
            else None
            for column, runs in zip(table.columns, by_column.values(), strict=True)
        ]
        seeds = {seed for cell in cells if cell for seed in cell.by_seed}
        table.methods.append(Method(name, len(seeds), cells))
    _note_uneven_cells(table)
    _add_average(table)
    return table


def _recipe(run: Run) -> object:
    params = run.checkpoint.info["lineage"].get("params") if run.checkpoint else None
    if run.checkpoint is None or params is None:
        return leaderboard.row_key(run)
    recipe = {name: value for name, value in params.items() if name not in (*BOOKKEEPING, "seed")}
    return json.dumps([recipe, run.checkpoint.step, run.execution], sort_keys=True)


def _columns(firsts: Sequence[Run]) -> list[Column]:
    columns = []
    for run in firsts:
        original = next(other for other in firsts if other.benchmark_id == run.benchmark_id)
        apart = [run.split] * (run.split != "test") + ["rematch"] * leaderboard.is_rematch(run)
        remarks = apart + fingerprints.differences(run.fingerprint, original.fingerprint)
        title = f"{run.benchmark}: {'; '.join(remarks)}" if remarks else str(run.benchmark)
        metric = run.benchmark.metric if run.benchmark else scenes.SUCCESS
        columns.append(Column(title, metric, None if apart else run.benchmark_id))
    return columns


def _training_seed(run: Run) -> object:
    """A fine-tune's seed includes its ancestors'. A policy whose seed is unknown is told by its name."""
    line = leaks.lineage(run.checkpoint) if run.checkpoint else []
    seeds = tuple(each.info["lineage"].get("params", {}).get("seed") for each in line)
    return seeds if seeds and seeds[0] is not None else run.policy


def _cell(rows: list[Row], column: Column, reported: set[str], flags: list[str]) -> Cell:
    marks, repeats = set(), defaultdict(list)
    for row in rows:
        repeats[_training_seed(row.run)].append(row.value or 0.0)
        if count := row.scenes_trained_on:
            marks.add(TRAINED_MARK)
            flags.append(f"{TRAINED_MARK} {row.name} was trained on {count} of the reported scenes of {column.title}.")
        if rivals := leaks.passed_over(row.runs, row.scenes, reported):
            marks.add(SELECTED_MARK)
            flags.append(
                f"{SELECTED_MARK} {row.name} may have been selected on the reported scenes of {column.title}: "
                f"its training's {', '.join(rivals)} met them too."
            )
    by_seed = {seed: statistics.fmean(values) for seed, values in repeats.items()}
    return Cell(column.metric, by_seed, rows, "".join(sorted(marks)))


def _add_average(table: Table) -> None:
    """Over one column of test scenes per benchmark: the one that has most methods, or else the first."""
    by_suite = defaultdict(list)
    for place, column in enumerate(table.columns):
        if column.suite is not None:
            by_suite[column.suite].append(place)
    places = [
        min(alike, key=lambda place: sum(method.cells[place] is None for method in table.methods))
        for alike in by_suite.values()
    ]
    columns = [table.columns[place] for place in places]
    if len(columns) < 2 or len({column.metric for column in columns}) > 1:
        return
    spanned = "each suite" if len(columns) == len(table.columns) else " and ".join(each.title for each in columns)
    table.notes.append(f"Average weighs {spanned} equally.")
    table.columns.append(Column("Average", columns[0].metric))
    for method in table.methods:
        method.cells.append(_average([method.cells[place] for place in places]))


def _average(cells: Sequence[Cell | None]) -> Cell | None:
    """Each seed's mean over the suites, for the seeds that have every suite."""
    present = [cell for cell in cells if cell is not None]
    if len(present) < len(cells):
        return None
    complete = [seed for seed in present[0].by_seed if all(seed in cell.by_seed for cell in present)]
    means = {seed: statistics.fmean(cell.by_seed[seed] for cell in present) for seed in complete}
    marks = "".join(sorted({mark for cell in present for mark in cell.marks}))
    return Cell(present[0].metric, means, marks=marks) if means else None


def _note_uneven_cells(table: Table) -> None:
    for place, column in enumerate(table.columns):
        cells = [(method, cell) for method in table.methods if (cell := method.cells[place])]
        rows = [row for _, cell in cells for row in cell.rows]
        if len({frozenset(row.scenes) for row in rows}) > 1:
            table.notes.append(f"On {column.title}, not all runs met the same scenes.")
        if errors := sum(row.outcomes["error"] for row in rows):
            table.notes.append(f"On {column.title}, episodes that ended in an error count as failures: {errors}.")
        for method, cell in cells:
            if len(cell.values) < len(cell.rows):
                table.notes.append(
                    f"On {column.title}, {method.name} has {len(cell.rows)} results from {len(cell.values)} "
                    f"training seed{'s' * (len(cell.values) > 1)}: repeats of a seed are averaged first."
                )
            if len(cell.values) < method.seeds:
                table.notes.append(
                    f"{method.name} has {len(cell.values)} of its {method.seeds} seeds on {column.title}."
                )
