"""Saving, showing and exporting reports."""

from django.contrib import messages
from django.core.exceptions import BadRequest
from django.http import Http404, HttpRequest, HttpResponse, QueryDict
from django.shortcuts import get_object_or_404, redirect, render
from django.utils.http import content_disposition_header
from django.views.decorators.http import require_safe

from jobs.catalog import provenance
from jobs.errors import Refused
from jobs.kinds.stress import tables as stress_tables
from jobs.models import Benchmark, Report
from jobs.results import cached_boards, methods, reports
from webapp import tables
from webapp.archives import safe_name
from webapp.listings import RUNS
from webapp.queries import asked_set, ids, whole_number
from webapp.report_code import ReportCode
from webapp.views.launch import form_page
from webapp.views.problems import field_errors


@form_page
def new_report(request: HttpRequest) -> HttpResponse:
    # The form holds the runs that it showed, since a board may have gained or lost rows meanwhile.
    chosen = ids(request.POST.getlist("runs"), "A run") or _chosen_runs(request.GET)
    runs = list(RUNS.records().filter(pk__in=chosen).order_by("pk"))
    replaced = reports.replaced_among(runs)
    try:
        if not runs:
            raise Refused("Select the evaluations that the report should hold.")
        suggested = methods.suggest([run for run in runs if run not in replaced])
    except Refused as error:
        if request.method == "POST":  # that page shows what was typed
            raise BadRequest(str(error)) from error
        messages.error(request, str(error))
        return redirect("reports")
    names, errors = request.POST.getlist("method"), dict[str, str]()
    if names and len(names) != len(suggested):
        raise BadRequest("Some of these runs have been deleted since the form was shown. Open it again.")
    named = list(zip(names or suggested, suggested.values(), strict=True))
    if request.method == "POST":
        with field_errors(errors):
            return redirect("report", reports.save(request.POST.get("name", ""), named, asked_set(request.GET)).pk)
    context = {"methods": named, "name": request.POST.get("name", ""), "errors": errors, "runs": chosen}
    return render(request, "results/new_report.html", context | {"replaced": replaced}, status=422 if errors else 200)


def _chosen_runs(query: QueryDict) -> list[int]:
    """Returns the `run` ids. With a `board`, returns the runs of its ticked rows, or else of all its finished rows."""
    if "board" not in query:
        return ids(query.getlist("run"), "A run")
    benchmark, _, digest = query.get("board", "").partition("-")
    boards = cached_boards.boards(get_object_or_404(Benchmark, pk=whole_number(benchmark, "The benchmark")))
    rows = [row for board in boards if board.digest == digest for row in board.rows]
    if ticked := set(ids(query.getlist("row"), "A run")):
        return [*ticked, *(pk for row in rows if ticked.intersection(row.run_ids) for pk in row.run_ids)]
    return [pk for row in rows if not (row.unfinished or row.held_back) for pk in row.run_ids]


@require_safe
def report_page(request: HttpRequest, pk: int) -> HttpResponse:
    report = get_object_or_404(Report, pk=pk)
    runs = RUNS.records().filter(report_entries__report=report).order_by("pk")
    table = reports.build(report, asked := asked_set(request.GET))
    context = {"report": report, "table": table, "runs": runs, "stress_tables": stress_tables.of_report(report)}
    set_not_found = asked and not any(column.chosen.as_asked for column in table.columns)
    return render(request, "results/report.html", context | {"set_not_found": set_not_found})


@require_safe
def report_export(request: HttpRequest, pk: int, ending: str) -> HttpResponse:
    report = get_object_or_404(Report, pk=pk)
    table = reports.build(report, asked_set(request.GET))
    stressed, code = stress_tables.of_report(report), ReportCode(report)
    texts = [(table.as_text(), [*table.notes, *table.flags])] if table.methods or not stressed else []
    texts += [(each.as_text(), [f"{each.heading}.", *each.notes]) for each in stressed]
    if ending == "csv":
        lines = _with_lines(table.as_numbers(), [line for each in stressed for line in each.as_numbers()])
        text, media_type = tables.to_csv(code.added_to(lines)), "text/csv"
    elif ending == "md":
        parts = [*(tables.to_markdown(*each) for each in texts), tables.to_markdown(code.as_text(), [], numbers=False)]
        text, media_type = "\n".join(parts), "text/markdown"
    elif ending == "tex":
        parts = [tables.to_latex(rows, " ".join([f"{report.name}.", *notes])) for rows, notes in texts]
        text, media_type = "".join([*parts, tables.to_latex_comments(code.as_text())]), "text/x-tex"
    elif ending == "json":
        text, media_type = provenance.as_json(code.runs), "application/json"
    else:
        raise Http404("A report exports as csv, md or tex, and its code as json.")
    disposition = content_disposition_header(True, f"{safe_name(report.name)}.{ending}") or ""
    return HttpResponse(text, content_type=f"{media_type}; charset=utf-8", headers={"Content-Disposition": disposition})


def _with_lines(table: list[list[object]], more: list[dict[str, object]]) -> list[list[object]]:
    """Adds lines that are given by their headings, and any columns that they bring."""
    header = [*dict.fromkeys([*table[0], *(name for line in more for name in line)])]
    lines = [*(dict(zip(map(str, table[0]), line, strict=True)) for line in table[1:]), *more]
    return [header, *([line.get(str(name)) for name in header] for line in lines)]
