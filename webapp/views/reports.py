"""Saving, showing and exporting reports."""

from django.contrib import messages
from django.http import Http404, HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404, redirect, render
from django.utils.http import content_disposition_header
from django.views.decorators.http import require_safe

from jobs.errors import BadParameters, Refused
from jobs.models import Report
from jobs.results import reports
from webapp import tables
from webapp.archives import safe_name
from webapp.listings import REPORTS, RUNS
from webapp.queries import ids
from webapp.views.launch import form_page


@require_safe
def report_list(request: HttpRequest) -> HttpResponse:
    return render(request, "results/reports.html", {"list": REPORTS.context(request.GET)})


@form_page
def new_report(request: HttpRequest) -> HttpResponse:
    runs = RUNS.records().filter(pk__in=ids(request.GET.getlist("run"), "A run")).order_by("pk")
    try:
        if not runs:
            raise Refused("Select the evaluations that the report should hold.")
        suggested = reports.suggest_methods(list(runs))
    except Refused as error:
        messages.error(request, str(error))
        return redirect("reports")
    names, errors = request.POST.getlist("method"), {}
    methods = list(zip(names if len(names) == len(suggested) else suggested, suggested.values(), strict=True))
    if request.method == "POST":
        try:
            return redirect("report", reports.save(request.POST.get("name", ""), methods).pk)
        except BadParameters as error:
            errors = error.errors
    context = {"methods": methods, "name": request.POST.get("name", ""), "errors": errors}
    return render(request, "results/new_report.html", context, status=422 if errors else 200)


@require_safe
def report_page(request: HttpRequest, pk: int) -> HttpResponse:
    report = get_object_or_404(Report, pk=pk)
    runs = RUNS.records().filter(report_entries__report=report).prefetch_related("tags").order_by("pk")
    return render(request, "results/report.html", {"report": report, "table": reports.build(report), "runs": runs})


@require_safe
def report_export(request: HttpRequest, pk: int, ending: str) -> HttpResponse:
    report = get_object_or_404(Report, pk=pk)
    table = reports.build(report)
    remarks = [*table.notes, *table.flags]
    if ending == "csv":
        text, media_type = tables.to_csv(table.as_numbers()), "text/csv"
    elif ending == "md":
        text, media_type = tables.to_markdown(table.as_text(), remarks), "text/markdown"
    elif ending == "tex":
        text, media_type = tables.to_latex(table.as_text(), " ".join([f"{report.name}.", *remarks])), "text/x-tex"
    else:
        raise Http404("A report exports as csv, md or tex.")
    disposition = content_disposition_header(True, f"{safe_name(report.name)}.{ending}") or ""
    return HttpResponse(text, content_type=f"{media_type}; charset=utf-8", headers={"Content-Disposition": disposition})
