"""The Storage page: what takes the space, and the files that no record refers to."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from django.contrib import messages
from django.db.models import Count, Sum
from django.http import Http404, HttpRequest, HttpResponse, HttpResponseBase
from django.shortcuts import redirect, render
from django.views.decorators.http import require_POST, require_safe

from jobs.models import Artifact, Run
from jobs.storage import artifacts, set_aside, storage, tidying
from webapp import archives
from webapp.access import needs
from webapp.models import Role
from webapp.views.problems import refusal_as_message

_LARGEST_SHOWN = 15
_ACTIONS: dict[str, tuple[Callable[[int], None], str]] = {
    "restore": (set_aside.restore, "The files of run {} are back in their place. No run or episode is made of them."),
    "delete": (set_aside.delete, "Deleted the files that were set aside from run {}."),
    "delete-restored": (set_aside.delete_restored, "Deleted the restored files of run {}."),
}


@needs(Role.ADMINISTRATOR)
@require_safe
def storage_page(request: HttpRequest) -> HttpResponse:
    by_run = Artifact.kept().values("run_id").annotate(size=Sum("bytes"), folders=Count("*")).order_by("-size")
    of_runs = by_run.filter(run_id__in=Run.objects.all())
    piles = [set_aside.pile(run_id) for run_id in reversed(set_aside.run_ids())]
    context = {
        "address": storage().address("").rstrip("/"),
        "stored": artifacts.total_bytes(Artifact.kept()),
        "largest": _with_runs(of_runs.filter(missing=False)[:_LARGEST_SHOWN]),
        "missing": _with_runs(of_runs.filter(missing=True)),
        "piles": piles,
        "set_aside": sum(pile.bytes for pile in piles),
        "restored": by_run.exclude(run_id__in=Run.objects.all()),
    }
    return render(request, "storage.html", context)


def _with_runs(totals: Iterable[Mapping[str, Any]]) -> list[dict[str, Any]]:
    runs = Run.objects.defer("preflight").in_bulk([each["run_id"] for each in totals])
    return [{**each, "run": runs[each["run_id"]]} for each in totals if each["run_id"] in runs]


@needs(Role.ADMINISTRATOR)
@require_POST
def tidy(request: HttpRequest) -> HttpResponse:
    with refusal_as_message(request):
        tidied = tidying.tidy()
        messages.success(request, f"Folders newly set aside: {len(tidied.set_aside)}. Missing: {len(tidied.missing)}.")
    return redirect("storage")


@needs(Role.ADMINISTRATOR)
@require_POST
def act(request: HttpRequest, pk: int) -> HttpResponse:
    if (action := request.POST.get("action", "")) not in _ACTIONS:
        raise Http404("The Storage page has no such action.")
    work, message = _ACTIONS[action]
    with refusal_as_message(request):
        work(pk)
        messages.success(request, message.format(pk))
    return redirect("storage")


@needs(Role.ADMINISTRATOR)
@require_safe
def download(request: HttpRequest, pk: int) -> HttpResponseBase:
    """Downloads the files that were set aside from a run, or else its restored files."""
    places = [set_aside.folder_of(pk)]
    if not storage().exists(places[0]):
        places = list(Artifact.kept().filter(run_id=pk).order_by("path").values_list("path", flat=True))
    if not places:
        raise Http404(f"No files of run {pk} are stored.")
    entries = (
        (f"{place.removeprefix(f'{set_aside.FOLDER}/')}/{name}", file)
        for place in places
        for name, file in storage().present_files_in(place)
    )
    return archives.zip_response(f"files-of-run-{pk}", entries)
