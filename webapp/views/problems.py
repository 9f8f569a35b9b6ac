"""Error pages that say what happened and what to do."""

from django.http import HttpRequest, HttpResponse, JsonResponse
from django.shortcuts import render
from django.template.loader import render_to_string
from django.urls import Resolver404


def bad_request(request: HttpRequest, exception: Exception) -> HttpResponse:
    return _problem(request, 400, "This request makes no sense", str(exception))


def forbidden(request: HttpRequest, exception: Exception) -> HttpResponse:
    return _problem(request, 403, "Not allowed", str(exception))


def not_found(request: HttpRequest, exception: Exception) -> HttpResponse:
    detail = "Nothing lives at this address." if isinstance(exception, Resolver404) else str(exception)
    if detail.endswith("matches the given query."):
        detail = f"There is no such {detail.split()[1].lower()}. It may have been deleted."
    return _problem(request, 404, "Not found", detail)


def server_error(request: HttpRequest) -> HttpResponse:
    detail = "The terminal that runs Rollyard shows the cause. `rollyard doctor` checks the installation."
    return HttpResponse(render_to_string("problem.html", {"title": "Something broke", "detail": detail}), status=500)


def _problem(request: HttpRequest, status: int, title: str, detail: str) -> HttpResponse:
    if request.path.startswith("/api/"):
        return JsonResponse({"detail": detail}, status=status)
    return render(request, "problem.html", {"title": title, "detail": detail}, status=status)
