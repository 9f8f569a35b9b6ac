"""The download of an export."""

from django.http import Http404, HttpRequest, HttpResponseBase
from django.shortcuts import get_object_or_404
from django.views.decorators.http import require_safe

from jobs.kinds.exporting.spec import Export
from jobs.models import Run
from webapp import archives


@require_safe
def export_download(request: HttpRequest, pk: int) -> HttpResponseBase:
    run = get_object_or_404(Run, pk=pk)
    if not isinstance(run.spec, Export):
        raise Http404(f"Run {pk} is not an export.")
    if run.status != Run.Status.SUCCEEDED:
        raise Http404(f"Run {pk} has no export: its status is '{run.status}'.")
    if not (entries := list(archives.folder_entries(run.result["folder"]))):
        raise Http404(f"The files of run {pk} are missing from storage. Clone the run to write them again.")
    return archives.zip_response(run.title.removeprefix("Export "), entries)
