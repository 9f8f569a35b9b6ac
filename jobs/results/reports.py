"""Saved reports: methods as rows, suites as columns, mean and spread over training seeds."""

import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from django.db import transaction
from django.template.defaultfilters import pluralize

from jobs.errors import BadParameters
from jobs.models import Report, ReportEntry, Run
from jobs.params import Line, Params, validate
from jobs.results import caveats, fingerprints, leaderboard, leaks, methods, metrics, platforms, rules
from jobs.results.episode_sets import EpisodeSet, NamedSet
from jobs.results.grouping import grouped
from jobs.results.leaderboard import Row
from jobs.results.metrics import METRICS

TRAINED_MARK, SELECTED_MARK, LACKING_MARK, DISPUTED_MARK = "†", "‡", "§", "¶"
METHOD_NOTE = "Mean ± sample standard deviation over training seeds; n is the number of episodes of each seed."
_MARKS_IN_WORDS = {
    TRAINED_MARK: "trained on these episodes",
    SELECTED_MARK: "selected on these episodes",
    LACKING_MARK: "lacks some of the column's episodes",
}


@dataclass
class Column:
    title: str
    metric: str
    suite: int | None = None  # the benchmark's id, if the column holds its test episodes under its own rules
    episodes: int = 0
    chosen: EpisodeSet = field(default_factory=EpisodeSet)
    disputes: dict[Run, caveats.Caveat] = field(default_factory=dict)  # by the first run of a row

    @property
    def heading(self) -> str:
        unit = METRICS[self.metric].unit
        return f"{self.title} ({unit}, n={self.episodes})" if self.episodes else f"{self.title} ({unit})"


@dataclass
class Cell:
    metric: str
    by_seed: dict[object, float]
    counts: list[int]  # of episodes, for each result behind it
    rows: list[Row] = field(default_factory=list)
    marks: str = ""
    cautions: list[str] = field(default_factory=list)  # a few words for each caveat

    @property
    def values(self) -> list[float]:
        return list(self.by_seed.values())

    @property
    def mean(self) -> float:
        return statistics.fmean(self.values)

    @property
    def std(self) -> float | None:
        return statistics.stdev(self.values) if len(self.values) > 1 else None

    @property
    def lacks(self) -> bool:
        return LACKING_MARK in self.marks

    @property
    def figure(self) -> str:
        text = METRICS[self.metric].figure(self.mean)
        if self.std is not None:
            text += f" ± {METRICS[self.metric].amount(self.std)}"
        return text + self.marks

    @property
    def count(self) -> str:
        if len(self.counts) > 1 and len(set(self.counts)) == 1:
            return f"{len(self.counts)} × {self.counts[0]}"
        return " + ".join(map(str, self.counts))

    @property
    def text(self) -> str:
        """With its count, where that is not its column's."""
        return f"{self.figure} (n={self.count})" if self.lacks else self.figure


@dataclass
class Method:
    name: str
    seeds: int
    cells: list[Cell | None]  # by column
    unseeded: bool = False  # it joins several policies, and the training seed of some is unknown

    @property
    def repeats(self) -> str:
        return f"{self.seeds} policies" if self.unseeded else str(self.seeds)


@dataclass
class Table:
    columns: list[Column]
    methods: list[Method]
    flags: list[str]
    notes: list[str]

    def as_text(self) -> list[list[str]]:
        body = [
            [each.name, each.repeats, *(cell.text if cell else "–" for cell in each.cells)] for each in self.methods
        ]
        return [["Method", "Seeds", *(column.heading for column in self.columns)], *body]

    def as_numbers(self) -> list[list[object]]:
        """One line per cell, unrounded."""
        lines: list[list[object]] = [
            ["method", "suite", "metric", "mean", "deviation", "seeds", "flags", "runs", "episodes"]
        ]
        for method in self.methods:
            for column, cell in zip(self.columns, method.cells, strict=True):
                if cell is not None:
                    runs = " ".join(str(run.pk) for row in cell.rows for run in row.runs)
                    flags = "; ".join(
                        [*(words for mark, words in _MARKS_IN_WORDS.items() if mark in cell.marks), *cell.cautions]
                    )
                    numbers = [cell.mean, cell.std, len(cell.values)]
                    lines.append([method.name, column.title, column.metric, *numbers, flags, runs, sum(cell.counts)])
        return lines


class _Names(Params):
    name: Line
    methods: list[Line]


def replaced_among(runs: Sequence[Run]) -> list[Run]:
    """The superseded runs that have a successor among these. A report decides this once, when it is saved."""
    superseded = leaderboard.superseded_among(runs)
    current = {leaderboard.pooling_key(run) for run in runs if run.pk not in superseded}
    return [run for run in runs if run.pk in superseded and leaderboard.pooling_key(run) in current]


@transaction.atomic
def save(name: str, named: Sequence[tuple[str, Sequence[Run]]], asked: NamedSet | None = None) -> Report:
    """Groups of runs that are given one method's name become one row."""
    names = validate(_Names, {"name": name, "methods": [method for method, _ in named]})
    if not named:
        raise BadParameters({"methods": "A report needs at least one run."})
    report = Report.objects.create(name=names.name, set_name=asked.name if asked else "")
    ReportEntry.objects.bulk_create(
        ReportEntry(report=report, run=run, method=method, seed=methods.training_seed(run))
        for method, (_, runs) in zip(names.methods, named, strict=True)
        for run in runs
    )
    return report


def build(report: Report, asked: NamedSet | None = None) -> Table:
    """Each column is scored as a leaderboard of its runs would be: on the set asked for, or else the saved one."""
    asked = asked or (NamedSet.parse(report.set_name) if report.set_name else None)
    pinned = report.entries.exclude(run__in=Run.stress_tests())  # which have tables of their own
    entries = list(pinned.select_related("run__checkpoint", "run__benchmark").order_by("run_id"))
    reported = {entry.run.policy for entry in entries}
    seed_of = {entry.run: _seed(entry) for entry in entries}
    # Unlike results never share a column.
    by_column: dict[object, dict[str, list[Run]]] = defaultdict(lambda: defaultdict(list))
    for entry in entries:
        run = entry.run
        episode_group = run.split, leaderboard.is_replication(run), run.perturb
        by_column[run.benchmark_id, episode_group, fingerprints.digest(run.fingerprint)][entry.method].append(run)
    columns = _columns([[run for runs in named.values() for run in runs] for named in by_column.values()])
    table = Table(columns, [], [], [METHOD_NOTE])
    scored = [_score(column, named, asked) for column, named in zip(columns, by_column.values(), strict=True)]
    for name in dict.fromkeys(entry.method for entry in entries):
        cells = [
            _cell(rows[name], column, seed_of, reported, table.flags) if name in rows else None
            for column, rows in zip(columns, scored, strict=True)
        ]
        seeds = {seed for cell in cells if cell for seed in cell.by_seed}
        unseeded = len(seeds) > 1 and any(isinstance(seed, str) for seed in seeds)
        table.methods.append(Method(name, len(seeds), cells, unseeded))
        if unseeded:
            table.notes.append(f"{name} joins policies without a known training seed, so its ± is over policies.")
    for column, rows in zip(columns, scored, strict=True):
        if mixed := platforms.mixed_renderers((name, row.renderers) for name in rows for row in rows[name]):
            table.notes.append(f"On {column.title}: {mixed}")
    table.methods.sort(key=lambda method: all(cell.lacks for cell in method.cells if cell))
    _note_uneven_cells(table)
    _add_average(table)
    return table


def _seed(entry: ReportEntry) -> object:
    seed = entry.seed or methods.training_seed(entry.run)
    return seed if isinstance(seed, str) else tuple(seed)


def _columns(groups: Sequence[Sequence[Run]]) -> list[Column]:
    remarks: dict[Run, list[str]] = {}
    for benchmark in {runs[0].benchmark_id for runs in groups}:
        own = [runs for runs in groups if runs[0].benchmark_id == benchmark]
        remarks |= zip((runs[0] for runs in own), rules.remarks_on(own), strict=True)
    columns = []
    for runs in groups:
        run = runs[0]
        apart = [] if run.split == "test" else [run.split]
        if leaderboard.is_replication(run):
            apart.append("replication")
        if run.perturb:
            apart.append(f"under {run.perturb}")
        title = f"{run.benchmark}: {'; '.join(said)}" if (said := apart + remarks[run]) else str(run.benchmark)
        columns.append(Column(title, metrics.name_for(run), None if apart or rules.of_runs(runs) else run.benchmark_id))
    return columns


def _score(column: Column, named: dict[str, list[Run]], asked: NamedSet | None) -> dict[str, list[Row]]:
    """Chooses the column's episodes, and returns each method's rows."""
    method_of, kept = {}, []
    for name, runs in named.items():
        for row in leaderboard.make_rows(runs, column.metric, pinned=True):
            if not row.held_back:
                method_of[row.run] = name
                kept.append(row)
    column.disputes = caveats.disputes(kept)
    column.chosen, scored = leaderboard.score_alike(kept, asked)
    column.episodes = len(column.chosen)
    return grouped(scored, lambda row: method_of[row.run])


def _cell(
    rows: list[Row], column: Column, seed_of: Mapping[Run, object], reported: set[str], flags: list[str]
) -> Cell | None:
    """Rows that lack some of the column's episodes count only where the method has no others, and are then marked."""
    complete = [row for row in rows if row.set_name]
    marks, repeats = set() if complete else {LACKING_MARK}, defaultdict(list)
    cautions = {f"episodes without a {column.metric}"} if any(row.unvalued_count for row in rows) else set()
    for row in (row for row in rows if not row.set_name):
        alone = f"its figure counts its own {row.valued_count}, and compares with no other"
        effect = "it is left out" if complete or row.value is None else alone
        flags.append(f"{LACKING_MARK} On {column.title}, {row.name} {_why_apart(row, column)}, so {effect}.")
    if not (rows := complete or [row for row in rows if row.value is not None]):
        return None
    for row in rows:
        repeats[seed_of[row.run]].append(row.value or 0.0)
        if count := row.episodes_trained_on:
            marks.add(TRAINED_MARK)
            flags.append(
                f"{TRAINED_MARK} {row.name} was trained on {count} of the reported episodes of {column.title}."
            )
        if rivals := leaks.selected_on_test(row.runs, row.results, reported):
            marks.add(SELECTED_MARK)
            flags.append(
                f"{SELECTED_MARK} {row.name} may have been selected on the reported episodes of {column.title}: "
                f"its training's {', '.join(rivals)} had results on them too."
            )
        if dispute := column.disputes.get(row.run):
            marks.add(DISPUTED_MARK)
            cautions.add(dispute.words)
            flags.append(f"{DISPUTED_MARK} On {column.title}, {row.name} {dispute.predicate}.")
        for caveat in caveats.of_row(row):
            cautions.add(caveat.words)
            flags.append(f"On {column.title}, {row.name} {caveat.predicate}.")
    by_seed = {seed: statistics.fmean(values) for seed, values in repeats.items()}
    return Cell(
        column.metric, by_seed, [row.valued_count for row in rows], rows, "".join(sorted(marks)), sorted(cautions)
    )


def _why_apart(row: Row, column: Column) -> str:
    if count := row.unvalued_count:
        return f"has {count} {'error' if row.errors else 'episode'}{pluralize(count)} without a {column.metric}"
    if row.lacking:
        return f"lacks {len(row.lacking)} of the {column.episodes} episode{pluralize(column.episodes)}"
    return "has uneven tasks"


def _add_average(table: Table) -> None:
    """Averages one column per benchmark: of those with test episodes under its own rules, the one with most methods."""
    by_suite = grouped(range(len(table.columns)), lambda place: table.columns[place].suite)
    places = [
        min(alike, key=lambda place: sum(method.cells[place] is None for method in table.methods))
        for suite, alike in by_suite.items()
        if suite is not None and METRICS[table.columns[alike[0]].metric].bounded  # returns share no scale
    ]
    columns = [table.columns[place] for place in places]
    if len(columns) < 2 or len({column.metric for column in columns}) > 1:
        return
    spanned = "each suite" if len(columns) == len(table.columns) else " and ".join(each.title for each in columns)
    table.notes.append(f"Average weighs {spanned} equally.")
    episodes = sum(column.episodes for column in columns)
    table.columns.append(Column("Average", columns[0].metric, episodes=episodes))
    for method in table.methods:
        method.cells.append(_average([method.cells[place] for place in places], episodes))


def _average(cells: Sequence[Cell | None], episodes: int) -> Cell | None:
    """Each seed's mean over the suites, for the seeds that have every suite whole."""
    present = [cell for cell in cells if cell is not None and not cell.lacks]
    if len(present) < len(cells):
        return None
    complete = [seed for seed in present[0].by_seed if all(seed in cell.by_seed for cell in present)]
    means = {seed: statistics.fmean(cell.by_seed[seed] for cell in present) for seed in complete}
    marks = "".join(sorted({mark for cell in present for mark in cell.marks}))
    cautions = sorted({words for cell in present for words in cell.cautions})
    return Cell(present[0].metric, means, [episodes] * len(means), marks=marks, cautions=cautions) if means else None


def _note_uneven_cells(table: Table) -> None:
    for place, column in enumerate(table.columns):
        cells = [(method, cell) for method in table.methods if (cell := method.cells[place])]
        errors = sum(row.errors for _, cell in cells for row in cell.rows)
        if errors and METRICS[column.metric].bounded:
            table.notes.append(f"On {column.title}, episodes that ended in an error count as failures: {errors}.")
        for method, cell in cells:
            if len(cell.values) < len(cell.rows):
                table.notes.append(
                    f"On {column.title}, {method.name} has {len(cell.rows)} results from {len(cell.values)} "
                    f"training seed{pluralize(cell.values)}: repeats of a seed are averaged first."
                )
            if len(cell.values) < method.seeds:
                table.notes.append(
                    f"{method.name} has {len(cell.values)} of its {method.seeds} seeds on {column.title}."
                )
