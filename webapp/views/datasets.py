"""Datasets: the list, one dataset with its distributions, and the forms that make new versions."""

from typing import Any

from django.contrib import messages
from django.http import Http404, HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404, redirect, render
from django.views.decorators.http import require_safe

from jobs.catalog import distributions, outputs, prompts, versions
from jobs.kinds.amend.spec import AmendParams
from jobs.launch.launching import launch
from jobs.models import Dataset, Output
from rollyard.recording import RecordingError
from webapp.access import member
from webapp.forms import Form
from webapp.listings import EPISODES
from webapp.views.launch import form_page
from webapp.views.problems import field_errors

_FORMS = {"filter": Form(versions.Filter), "split": Form(versions.Split), "merge": Form(versions.Merge)}
_WAYS = [*_FORMS, "correct"]
_SUGGESTED_ENDINGS = {
    "filter": {"name": "filtered"},
    "split": {"name": "train", "other_name": "held-out"},
    "merge": {"name": "merged"},
}
_MOST_CHOICES = 500  # a request takes a thousand fields


@require_safe
def dataset_page(request: HttpRequest, pk: int) -> HttpResponse:
    dataset = get_object_or_404(Dataset, pk=pk)
    context = {"dataset": dataset, "list": EPISODES.context(request.GET, {"dataset": pk})}
    return render(request, "library/dataset.html", context)


@require_safe
def dataset_contents(request: HttpRequest, pk: int) -> HttpResponse:
    """This part of the dataset's page loads separately, because the first visit has to read the recordings."""
    dataset = get_object_or_404(Dataset, pk=pk)
    episodes = list(
        dataset.ordered_episodes().only("task", "index", "steps", "outcome", "flaws", "content_hash", "perturb")
    )
    context: dict[str, Any] = {"dataset": dataset, "tasks": distributions.tasks(episodes)}
    try:
        found = distributions.summary(dataset)
        context |= {"summary": found, "concerns": distributions.concerns(episodes, found)}
    except RecordingError as error:
        context["concerns"] = [distributions.Concern(str(error))]
    return render(request, "library/dataset_contents.html", context)


@form_page
def new_version(request: HttpRequest, pk: int, way: str) -> HttpResponse:
    dataset = get_object_or_404(Dataset, pk=pk)
    if way == "correct":
        return _correction(request, dataset)
    if way not in _FORMS:
        raise Http404(f"A dataset can be filtered, split, merged or corrected; there is no '{way}'.")
    form, errors = _FORMS[way], dict[str, str]()
    tasks = sorted(dataset.task_counts) if len(dataset.task_counts) <= _MOST_CHOICES else []
    if request.method == "POST":
        values = form.read(request.POST) | ({"tasks": None} if way == "filter" and not tasks else {})
        with field_errors(errors):
            return redirect("dataset", _make(request, dataset, way, values).pk)
    else:
        names = {box: f"{dataset.name[:80]}-{ending}" for box, ending in _SUGGESTED_ENDINGS[way].items()}
        values = {box: outputs.unused_name(Output.DATASET, name) for box, name in names.items()} | {"tasks": tasks}
    section = form.section(values, errors)
    compared = _compared(dataset) if way == "merge" else []
    choices = {"tasks": tasks, "others": [other.name for other, how in compared if not how][:_MOST_CHOICES]}
    for field in section["basic"]:
        if field.name in choices:
            field.widget, field.options = "checkboxes", [(name, "") for name in choices[field.name]]
    section["basic"] = [field for field in section["basic"] if field.name not in choices or field.options]
    context = {
        "dataset": dataset,
        "way": way,
        "ways": _WAYS,
        "alone": way == "merge" and not choices["others"],
        "unlike": sorted((pair for pair in compared if pair[1]), key=lambda pair: len(pair[1])),
        "sections": [section],
        "errors": errors,
        "other_errors": {name: text for name, text in errors.items() if name not in form.model.model_fields},
    }
    return render(request, "library/new_version.html", context, status=422 if errors else 200)


def _correction(request: HttpRequest, dataset: Dataset) -> HttpResponse:
    """A prompt's box is named by its rank, since a browser would alter the line breaks in its text."""
    form, errors = Form(AmendParams, leave_out=["dataset", "prompts"]), dict[str, str]()
    episodes, found, unreadable = prompts.sample(dataset), [], ""
    try:
        found = prompts.prompts_in(episodes).most_common()
    except RecordingError as error:
        unreadable = str(error)
    rows: list[dict[str, Any]] = [
        {"old": old, "count": count, "box": f"prompt-{rank}", "new": request.POST.get(f"prompt-{rank}", "").strip()}
        for rank, (old, count) in enumerate(found[:_MOST_CHOICES])
    ]
    if request.method == "POST":
        values = form.read(request.POST)
        chosen = {"dataset": dataset.name, "prompts": {row["old"]: row["new"] for row in rows if row["new"]}}
        with field_errors(errors):
            return redirect("run", launch("amend", values | chosen, owner=member(request)).pk)
    else:
        values = {"name": outputs.unused_name(Output.DATASET, f"{dataset.name[:80]}-corrected")}
    section = form.section(values, errors)
    for field in section["basic"]:
        if field.name == "rate":
            field.help = f"Empty keeps {1 / dataset.typed_specs.control_dt:g} Hz. {field.help}"
    context = {
        "dataset": dataset,
        "way": "correct",
        "ways": _WAYS,
        "prompts": rows,
        "read": len(episodes),
        "more": len(found) - len(rows),
        "unreadable": unreadable,
        "sections": [section],
        "errors": errors,
        "other_errors": {name: text for name, text in errors.items() if name in form.leave_out},
    }
    return render(request, "library/correction.html", context, status=422 if errors else 200)


def _make(request: HttpRequest, dataset: Dataset, way: str, values: dict[str, Any]) -> Dataset:
    if way != "split":
        return (versions.filtered if way == "filter" else versions.merged)(dataset, values)
    first, second = versions.split(dataset, values)
    messages.success(request, f"The other {second.episode_count:,} episodes are in {second.name}.")
    return first


def _compared(dataset: Dataset) -> list[tuple[Dataset, list[str]]]:
    """Every other dataset, and how it differs."""
    others = Dataset.objects.filter(archived=False).exclude(pk=dataset.pk).only("name", "specs").order_by("-pk")
    return [(other, versions.unlike(dataset, other)) for other in others]
