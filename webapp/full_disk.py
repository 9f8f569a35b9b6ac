"""Keeps the pages working on a full disk, so that people can cancel and delete runs to free it."""

from django.db import DatabaseError
from django.http import HttpRequest, HttpResponse, JsonResponse
from django.template.loader import render_to_string
from django.utils.deprecation import MiddlewareMixin

from jobs.storage import disk
from webapp.unsent import UnsentForm

_INSUFFICIENT_STORAGE = 507


class FullDisk(MiddlewareMixin):
    def process_request(self, request: HttpRequest) -> None:
        disk.make_room()

    def process_exception(self, request: HttpRequest, error: Exception) -> HttpResponse | None:
        if not isinstance(error, OSError | DatabaseError) or (cause := disk.cause_of(error)) is None:
            return None
        if isinstance(error, DatabaseError):
            disk.spend_reserve(whole=True)  # a large deletion needs more than a piece, and can now be sent again
        if request.path.startswith("/api/"):
            return JsonResponse({"detail": cause}, status=_INSUFFICIENT_STORAGE)
        context = {"title": "There is no room to save this", "detail": cause, "form": UnsentForm.of(request)}
        return HttpResponse(render_to_string("problem.html", context), status=_INSUFFICIENT_STORAGE)
