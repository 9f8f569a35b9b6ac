"""Leaderboards, and what members do to their rows."""

from collections.abc import Sequence
from typing import Any

from django.contrib import messages
from django.core.paginator import Page, Paginator
from django.db.models import Exists, OuterRef
from django.http import HttpRequest, HttpResponse, QueryDict
from django.shortcuts import get_object_or_404, redirect, render
from django.template.defaultfilters import pluralize

from jobs.errors import BadParameters
from jobs.launch import row_actions, sweeps
from jobs.models import Benchmark, Run
from jobs.recipes import config
from jobs.results import cached_boards
from jobs.results.cached_boards import Board, CachedRow
from jobs.results.leaderboard import Row
from jobs.results.metrics import METRICS
from jobs.results.statistics import Interval
from simulators.registry import simulators
from webapp.access import member
from webapp.queries import asked_set, ids, whole_number
from webapp.views.launch import form_page
from webapp.views.problems import refusal_as_message

ROWS_PER_PAGE = 25
_SORTS = ("value", "steps_to_success", "action_change", "inference_ms")
_MOST_COLUMNS = 12
_ROW_ACTIONS = ("complete", "complete_others", "supersede", "reinstate")


@form_page
def matrix(request: HttpRequest) -> HttpResponse:
    """Policies × benchmarks, each benchmark by its main board."""
    columns = [
        (benchmark, found[0]) for benchmark, found in cached_boards.boards_of(evaluated("test")).items() if found
    ]
    columns = sorted(columns, key=lambda column: -len(column[1].rows))
    shown, others = columns[:_MOST_COLUMNS], columns[_MOST_COLUMNS:]
    policies: dict[str, CachedRow] = {}
    for row in sorted((row for _, board in shown for row in board.rows), key=lambda row: row.rank is None):
        policies.setdefault(row.key, row)
    page = _page(list(policies.values()), request.GET)
    checkpoints = sweeps.loadable([row.policy for row in page if row.checkpoint_id])
    missing = [cell for benchmark, board in shown for cell in sweeps.missing_cells(benchmark, board, checkpoints)]
    if request.method == "POST":
        return _fill(request, missing, "Missing cells of the leaderboards")
    by_column = [{row.key: row for row in board.rows} for _, board in shown]
    axes = [METRICS[board.metric].axis(row.value or 0 for row in board.rows if row.rank) for _, board in shown]
    context = {
        "columns": shown,
        "others": [benchmark for benchmark, _ in others],
        "lines": [
            {"row": row, "cells": [(column.get(row.key), axis) for column, axis in zip(by_column, axes, strict=True)]}
            for row in cached_boards.with_runs(page)
        ],
        "page": page,
        "searchable": len(policies) > ROWS_PER_PAGE or "q" in request.GET,
        "missing": missing,
        "live": Run.evaluations().filter(status__in=Run.ACTIVE).exists(),
    }
    return render(request, "results/matrix.html", context)


@form_page
def leaderboard_page(request: HttpRequest, pk: int) -> HttpResponse:
    benchmark = get_object_or_404(Benchmark, pk=pk)
    if request.method == "POST" and (action := next((name for name in _ROW_ACTIONS if name in request.POST), None)):
        run = get_object_or_404(benchmark.runs, pk=whole_number(request.POST[action], "The run"))
        with refusal_as_message(request):
            return _act_on_row(request, action, run)
        return redirect(request.get_full_path())
    asked, selected = asked_set(request.GET), ids(request.GET.getlist("selected"), "The selection")
    boards = cached_boards.boards(benchmark, by_task=True, asked=asked)
    checkpoints = sweeps.checkpoints_for(benchmark)
    pages = [page_of(board, request.GET) for board in boards]
    missing = {
        board.digest: sweeps.missing_cells(
            benchmark, board, [*sweeps.loadable([row.policy for row in page if row.checkpoint_id]), *checkpoints]
        )
        for board, page in zip(boards, pages, strict=True)
    }
    if request.method == "POST":
        cells = [
            cell
            for cell in missing.get(request.POST.get("board", ""), [])
            if cell.policy in request.POST.getlist("policy")
        ]
        return _fill(request, cells, f"Missing cells of {benchmark.name}")
    underway = Run.evaluations().filter(benchmark=benchmark, split="test", status__in=Run.ACTIVE).count()
    context = {
        "benchmark": benchmark,
        "boards": [
            {"board": board, "page": page, "rows": rows, "heat_map": heat_map(rows), "missing": missing[board.digest]}
            for board, page in zip(boards, pages, strict=True)
            for rows in [cached_boards.with_runs(with_selected(board, page, selected))]
        ],
        "searchable": any(len(board.rows) > ROWS_PER_PAGE for board in boards) or "q" in request.GET,
        "underway": underway,
        "live": bool(underway),
        "can_evaluate": benchmark.simulator in simulators.loaded(),
        "has_recipe": benchmark.has_own_evaluator and benchmark.simulator in config.load().recipes,
        "selected": selected,
        "set_not_found": asked and not any(board.as_asked for board in boards),
        "completing": {run.completes_id for board in boards[:1] for run in board.underway} - {None},
    }
    return render(request, "results/leaderboard.html", context)


def evaluated(split: str) -> list[Benchmark]:
    runs = Run.evaluations().filter(split=split, archived=False, benchmark=OuterRef("pk"))
    return list(Benchmark.objects.filter(Exists(runs), archived=False).order_by("name"))


def heat_map(rows: Sequence[Row | CachedRow]) -> list[dict[str, Any]]:
    """A line per task and a cell per row, for templates/results/heat_map.html."""
    return [
        {"task": task, "cells": [(row, *row.task_figures[task]) for row in rows], "axis": _task_axis(rows, task)}
        for task in (rows[0].run.fingerprint.get("tasks", []) if rows else ())
    ]


def _task_axis(rows: Sequence[Row | CachedRow], task: str) -> Interval:
    """Each task has its own, since the returns of two tasks may differ in scale."""
    values = (row.task_figures[task][0] for row in rows if row.set_name)
    return METRICS[rows[0].metric].axis(value for value in values if value is not None)


def page_of(board: Board, query: QueryDict) -> "Page[CachedRow]":
    """Sorted by a column of templates/results/ranking.html, or else by rank. What is missing goes last."""
    rows, sort = board.rows, query.get("sort", "")
    if (column := sort.removeprefix("-")) in _SORTS:
        sign = -1 if sort.startswith("-") else 1
        rows = sorted(rows, key=lambda row: (getattr(row, column) is None, sign * (getattr(row, column) or 0)))
    return _page(rows, query)


def with_selected(board: Board, page: "Page[CachedRow]", run_ids: Sequence[int]) -> list[CachedRow]:
    """Ticked rows stay in sight on other pages, so that any two can be compared."""
    shown = {row.key for row in page}
    return [*(row for row in board.rows if row.run_ids[0] in run_ids and row.key not in shown), *page]


def _page(rows: Sequence[CachedRow], query: QueryDict) -> "Page[CachedRow]":
    for word in query.get("q", "").casefold().split():
        rows = [row for row in rows if word in row.name.casefold()]
    return Paginator(rows, ROWS_PER_PAGE).get_page(query.get("page"))


def _fill(request: HttpRequest, cells: Sequence[sweeps.MissingCell], name: str) -> HttpResponse:
    if not cells:
        messages.info(request, "Nothing was launched: no missing cell was chosen.")
        return redirect(request.get_full_path())
    launches = [params for cell in cells for params in cell.launches]
    try:
        return redirect("group", sweeps.launch_evaluations(name, launches, member(request)).pk)
    except BadParameters as error:
        messages.error(request, f"Nothing was launched. {error}")
        return redirect(request.get_full_path())


def _act_on_row(request: HttpRequest, action: str, run: Run) -> HttpResponse:
    if action == "complete":
        if group := row_actions.complete(run, asked_set(request.GET), member(request)):
            return redirect("group", group.pk)
        messages.success(request, f"The row of run {run.pk} has all of this board's episodes.")
        return redirect(request.get_full_path())
    if action == "complete_others":
        groups, refusals = row_actions.complete_others(run, asked_set(request.GET), member(request))
        for refusal in refusals:
            messages.error(request, str(refusal))
        if groups:
            messages.success(request, f"{len(groups)} row{pluralize(groups, ' is,s are')} being completed.")
        elif not refusals:
            messages.success(request, f"Every ranked row has all the episodes of the row of run {run.pk}.")
    elif action == "supersede":
        earlier = row_actions.supersede(run)
        messages.success(request, f"Run {run.pk} supersedes run{pluralize(earlier)} {', '.join(map(str, earlier))}.")
    else:
        run.superseded_by.clear()
        messages.success(request, f"Run {run.pk} counts again.")
    # Only test episodes have a leaderboard page to go back to.
    return redirect(request.get_full_path()) if run.split == "test" else redirect("run", run.pk)
