"""Leaderboards, and filling their missing cells."""

from collections.abc import Sequence
from typing import Any

from django.contrib import messages
from django.http import HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404, redirect, render

from jobs import sweeps
from jobs.errors import BadParameters
from jobs.models import Benchmark, Run
from jobs.recipes import config
from jobs.results import leaderboard, scenes
from jobs.results.leaderboard import Board, Row
from simulators.registry import simulators
from webapp.access import member
from webapp.queries import ids
from webapp.views.launch import form_page

_SORTS = ("value", "steps_to_success", "action_change", "inference_ms")
_MOST_COLUMNS = 12


@form_page
def matrix(request: HttpRequest) -> HttpResponse:
    """Policies × benchmarks, each benchmark by its main board."""
    tested = Benchmark.objects.filter(archived=False, runs__kind="evaluate", runs__split="test").distinct()
    columns = [
        (benchmark, found[0]) for benchmark in tested.order_by("name") if (found := leaderboard.boards(benchmark))
    ]
    columns = sorted(columns, key=lambda column: -len(column[1].rows))
    shown, others = columns[:_MOST_COLUMNS], columns[_MOST_COLUMNS:]
    policies = {leaderboard.row_key(row.run): row for _, board in shown for row in board.rows}
    checkpoints = [row.checkpoint for row in policies.values() if row.checkpoint]
    missing = [cell for benchmark, board in shown for cell in sweeps.missing_cells(benchmark, board, checkpoints)]
    if request.method == "POST":
        return _fill(request, missing, "Missing cells of the leaderboards")
    by_column = [{leaderboard.row_key(row.run): row for row in board.rows} for _, board in shown]
    context = {
        "benchmarks": [benchmark for benchmark, _ in shown],
        "others": [benchmark for benchmark, _ in others],
        "lines": [{"row": row, "cells": [column.get(key) for column in by_column]} for key, row in policies.items()],
        "missing": missing,
        "live": Run.objects.filter(kind="evaluate", status__in=Run.ACTIVE).exists(),
    }
    return render(request, "results/matrix.html", context)


@form_page
def leaderboard_page(request: HttpRequest, pk: int) -> HttpResponse:
    benchmark = get_object_or_404(Benchmark, pk=pk)
    boards = leaderboard.boards(benchmark)
    checkpoints = sweeps.checkpoints_for(benchmark)
    missing = {board.digest: sweeps.missing_cells(benchmark, board, checkpoints) for board in boards}
    if request.method == "POST":
        cells = [
            cell
            for cell in missing.get(request.POST.get("board", ""), [])
            if cell.policy in request.POST.getlist("policy")
        ]
        return _fill(request, cells, f"Missing cells of {benchmark.name}")
    underway = benchmark.runs.filter(kind="evaluate", split="test", status__in=Run.ACTIVE).count()
    context = {
        "benchmark": benchmark,
        "boards": [_presented(board, request.GET.get("sort", ""), missing[board.digest]) for board in boards],
        "underway": underway,
        "live": bool(underway),
        "playable": benchmark.simulator in simulators.load_all()[0],
        "has_recipe": benchmark.has_own_evaluator and benchmark.simulator in config.load().recipes,
        "selected": ids(request.GET.getlist("selected"), "The selection"),
    }
    return render(request, "results/leaderboard.html", context)


def heat_map(rows: Sequence[Row]) -> list[dict[str, Any]]:
    """A line per task and a cell per row, for templates/results/heat_map.html."""
    lines = []
    for task in rows[0].tasks:
        cells = []
        for row in rows:
            results = row.by_task[task]
            value, interval = scenes.estimate(results, row.metric)
            cells.append({"row": row, "value": value, "interval": interval, "scenes": len(results)})
        lines.append({"task": task, "cells": cells})
    return lines


def sorted_rows(board: Board, sort: str) -> list[Row]:
    """By a column of templates/results/ranking.html, or else by rank. What is missing goes last."""
    rows = board.rows
    if (column := sort.removeprefix("-")) in _SORTS:
        sign = -1 if sort.startswith("-") else 1
        rows = sorted(rows, key=lambda row: (getattr(row, column) is None, sign * (getattr(row, column) or 0)))
    return rows


def _presented(board: Board, sort: str, missing: list[sweeps.MissingCell]) -> dict[str, Any]:
    rows = sorted_rows(board, sort)
    return {"board": board, "rows": rows, "heat_map": heat_map(rows), "missing": missing}


def _fill(request: HttpRequest, cells: Sequence[sweeps.MissingCell], name: str) -> HttpResponse:
    if not cells:
        messages.info(request, "Nothing was launched: no missing cell was chosen.")
        return redirect(request.path)
    try:
        return redirect("group", sweeps.launch_evaluations(name, [cell.params for cell in cells], member(request)).pk)
    except BadParameters as error:
        messages.error(request, f"Nothing was launched. {error}")
        return redirect(request.path)
