"""The forms that start runs."""

from collections.abc import Callable
from typing import Any
from urllib.parse import urlencode

from django.contrib import messages
from django.http import Http404, HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404, redirect, render
from django.urls import reverse
from django.utils.html import escape
from django.views.decorators.http import require_http_methods, require_safe

from jobs.catalog.labels import Labels
from jobs.errors import BadParameters
from jobs.kind import choose_variant, run_kinds
from jobs.launch import demo, launching, sweeps
from jobs.models import Group, Run
from jobs.queue import lifecycle
from webapp.access import View, member, needs
from webapp.forms import Form
from webapp.models import Role
from webapp.queries import whole_number
from webapp.views.problems import field_errors

form_page = require_http_methods(["GET", "HEAD", "POST"])


def members_form(view: View) -> View:
    return needs(Role.MEMBER)(form_page(view))


@members_form
def single(request: HttpRequest, kind: str) -> HttpResponse:
    if kind not in _menu_kinds():
        raise Http404(f"There is no form for '{kind}'.")
    original = original_run(number, kind) if (number := request.GET.get("clone")) else None
    asked = original.params if original else request.GET
    parameter, spec = choose_variant(kind, asked)
    variant = {parameter: asked[parameter]} if parameter else {}
    if not variant and (ways := spec.forms()) and request.path not in dict(ways).values():
        return redirect(ways[0][1])
    try:
        model, description = spec.form_model(variant), spec.describe(variant)
        cloned = lifecycle.cloned_params(original) | original.stated_placement if original else {}
    except BadParameters as error:
        raise Http404(" ".join(error.errors.values())) from error
    form, placement, errors = Form(model), Form(launching.Placement), dict[str, str]()
    labels = Form(Labels, leave_out=model.model_fields)
    if request.method == "POST":
        values = variant | form.read(request.POST) | placement.read(request.POST) | labels.read(request.POST)
        with field_errors(errors):
            return redirect("run", launching.launch(kind, values, owner=member(request)).pk)
    else:
        if original and (lost := original.deleted_inputs()):
            cloned = _without(cloned, {each.partition(" ")[2] for each in lost})
            messages.warning(request, f"Left out, because it has been deleted since: the {', the '.join(lost)}.")
        values = cloned | form.initial(request.GET)
    query = urlencode({name: value if name == "recipe" else "" for name, value in variant.items()})
    section = form.section(values, errors)
    for more in (placement.section(values, errors), labels.section(values, errors)):
        section["advanced"] += more["advanced"]
        section["open"] |= more["open"]
    told = spec.forecast({name: value for name, value in values.items() if name in model.model_fields})
    return launch_page(request, kind, description, [section], errors, query=query, forecast=told)


@needs(Role.MEMBER)
@require_safe
def forecast(request: HttpRequest, kind: str) -> HttpResponse:
    """What the form's present values would launch."""
    if kind not in _menu_kinds():
        raise Http404(f"There is no form for '{kind}'.")
    spec = run_kinds.get(kind)
    return HttpResponse(escape(spec.forecast(Form(spec.params).read(request.GET))))


def original_run(number: str, kind: str) -> Run:
    return get_object_or_404(Run, pk=whole_number(number, "The run"), kind=kind)


def _without(params: dict[str, Any], lost: set[str]) -> dict[str, Any]:
    """Clears the names of deleted inputs, so that a clone never silently uses a newer record of the same name."""

    def remainder(value: Any) -> Any:
        if isinstance(value, dict):
            return {name: weight for name, weight in value.items() if name not in lost}
        return "" if isinstance(value, str) and value in lost else value

    return {name: remainder(value) for name, value in params.items()}


@members_form
def pipeline(request: HttpRequest) -> HttpResponse:
    forms = {
        "collect": Form(run_kinds.get("collect").params, "collect."),
        "train": Form(run_kinds.get("train").params, "train.", leave_out=["dataset", "check_against"]),
        "evaluate": Form(run_kinds.get("evaluate").params, "evaluate.", leave_out=["policy", "benchmark", "label"]),
    }
    errors: dict[str, str] = {}
    labels = Form(Labels).read(request.POST)
    if request.method == "POST":
        values = {kind: form.read(request.POST) for kind, form in forms.items()}
        with field_errors(errors):
            return redirect("group", launching.launch_pipeline(**values, labels=labels, owner=member(request)).pk)
    else:
        values = {kind: form.initial(request.GET) for kind, form in forms.items()}
        values["collect"].setdefault("benchmark", demo.BENCHMARK)
    sections = [
        form.section(values[kind], errors, f"{number}. {kind.capitalize()}")
        for number, (kind, form) in enumerate(forms.items(), start=1)
    ]
    sections.append({"title": "All three runs", "basic": Form(Labels).fields(labels, errors), "advanced": []})
    description = "Collect demonstrations, train on them and evaluate the result. Each run waits for the one before."
    return launch_page(request, "pipeline", description, sections, errors)


@members_form
def sweep(request: HttpRequest) -> HttpResponse:
    description = "Evaluate every chosen policy on every chosen benchmark, from the same initial states."
    return _sweep_page(request, Form(sweeps.SweepParams), sweeps.launch_sweep, description)


@members_form
def delay_sweep(request: HttpRequest) -> HttpResponse:
    description = "Evaluate the chosen policies with a simulated inference delay, and plot their results against it."
    return _sweep_page(request, Form(sweeps.DelaySweepParams), sweeps.launch_delay_sweep, description)


def _sweep_page(request: HttpRequest, form: Form, launch: Callable[..., Group], description: str) -> HttpResponse:
    errors: dict[str, str] = {}
    values = form.read(request.POST) if request.method == "POST" else form.initial(request.GET)
    if request.method == "POST":
        with field_errors(errors):
            return redirect("group", launch(values, owner=member(request)).pk)
    return launch_page(request, "sweep", description, [form.section(values, errors)], errors)


def tabs() -> dict[str, str]:
    return {"pipeline": "Pipeline", **_menu_kinds(), "sweep": "Sweep"}


def _menu_kinds() -> dict[str, str]:
    return {name: kind.title for name, kind in run_kinds.loaded().items() if kind.in_menu}


def _ways(kind: str) -> list[tuple[str, str]]:
    """(label, address) of each form that a tab has."""
    if kind == "sweep":
        return [("Over benchmarks", reverse("launch_sweep")), ("Over delays", reverse("launch_delay_sweep"))]
    return run_kinds.get(kind).forms() if kind in _menu_kinds() else []


def launch_page(
    request: HttpRequest,
    current: str,
    description: str,
    sections: list[dict[str, Any]],
    errors: dict[str, str],
    *,
    query: str = "",
    button: str = "Launch",
    forecast: str = "",
) -> HttpResponse:
    """`query` picks one of the tab's forms."""
    shown = {field.name for section in sections for field in (*section["basic"], *section["advanced"])}
    context = {
        "tabs": tabs(),
        "current": current,
        "ways": _ways(current),
        "action": f"{request.path}?{query}" if query else request.path,
        "button": button,
        "forecast": forecast,
        "description": description,
        "sections": sections,
        "errors": errors,
        "other_errors": {name: message for name, message in errors.items() if name not in shown},
    }
    return render(request, "launch/form.html", context, status=422 if errors else 200)
