"""The forms that start runs."""

from typing import Any

from django.http import Http404, HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404, redirect, render
from django.views.decorators.http import require_http_methods

from jobs import demo, launching, lifecycle, sweeps
from jobs.errors import BadParameters
from jobs.kinds.registry import run_kinds
from jobs.models import Run
from webapp.access import member
from webapp.forms import Form
from webapp.queries import whole_number

form_page = require_http_methods(["GET", "HEAD", "POST"])


@form_page
def single(request: HttpRequest, kind: str) -> HttpResponse:
    if kind not in _menu_kinds():
        raise Http404(f"There is no form for '{kind}'.")
    run_kind = run_kinds.get(kind)
    form, errors = Form(run_kind.params), {}
    if request.method == "POST":
        values = form.read(request.POST)
        try:
            return redirect("run", launching.launch(kind, values, owner=member(request)).pk)
        except BadParameters as error:
            errors = error.errors
    else:
        values = form.initial(request.GET)
        if original := request.GET.get("clone"):
            values = (
                lifecycle.cloned_params(get_object_or_404(Run, pk=whole_number(original, "The run"), kind=kind))
                | values
            )
    return _page(request, kind, run_kind.description, [form.section(values, errors)], errors)


@form_page
def pipeline(request: HttpRequest) -> HttpResponse:
    forms = {
        "collect": Form(run_kinds.get("collect").params, "collect."),
        "train": Form(run_kinds.get("train").params, "train.", leave_out=["dataset"]),
        "evaluate": Form(run_kinds.get("evaluate").params, "evaluate.", leave_out=["policy", "benchmark", "label"]),
    }
    errors = {}
    if request.method == "POST":
        values = {kind: form.read(request.POST) for kind, form in forms.items()}
        try:
            return redirect("group", launching.launch_pipeline(**values, owner=member(request)).pk)
        except BadParameters as error:
            errors = error.errors
    else:
        values = {kind: form.initial(request.GET) for kind, form in forms.items()}
        values["collect"].setdefault("benchmark", demo.BENCHMARK)
    sections = [
        form.section(values[kind], errors, f"{number}. {kind.capitalize()}")
        for number, (kind, form) in enumerate(forms.items(), start=1)
    ]
    description = "Collect demonstrations, train on them and evaluate the result. Each run waits for the one before."
    return _page(request, "pipeline", description, sections, errors)


@form_page
def sweep(request: HttpRequest) -> HttpResponse:
    form, errors = Form(sweeps.SweepParams), {}
    values = form.read(request.POST) if request.method == "POST" else form.initial(request.GET)
    if request.method == "POST":
        try:
            return redirect("group", sweeps.launch_sweep(values, owner=member(request)).pk)
        except BadParameters as error:
            errors = error.errors
    description = "Evaluate every chosen policy on every chosen benchmark, on the same scenes."
    return _page(request, "sweep", description, [form.section(values, errors)], errors)


def tabs() -> dict[str, str]:
    return {"pipeline": "Whole loop", **_menu_kinds(), "sweep": "Sweep"}


def _menu_kinds() -> dict[str, str]:
    return {name: kind.title for name, kind in run_kinds.load_all()[0].items() if kind.in_menu}


def _page(
    request: HttpRequest, current: str, description: str, sections: list[dict[str, Any]], errors: dict[str, str]
) -> HttpResponse:
    shown = {field.name for section in sections for field in (*section["basic"], *section["advanced"])}
    context = {
        "tabs": tabs(),
        "current": current,
        "description": description,
        "sections": sections,
        "errors": errors,
        "other_errors": {name: message for name, message in errors.items() if name not in shown},
    }
    return render(request, "launch/form.html", context, status=422 if errors else 200)
