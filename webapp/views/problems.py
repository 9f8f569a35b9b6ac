"""Error pages that say what happened and what to do."""

from collections.abc import Iterator
from contextlib import contextmanager
from http import HTTPStatus

from django.contrib import messages
from django.db import DatabaseError
from django.http import HttpRequest, HttpResponse, JsonResponse
from django.shortcuts import render
from django.template.loader import render_to_string
from django.urls import Resolver404
from django.utils.deprecation import MiddlewareMixin

from jobs.errors import BadParameters, Refused
from jobs.storage import disk
from webapp.unsent import UnsentForm


def bad_request(request: HttpRequest, exception: Exception) -> HttpResponse:
    return problem(request, 400, "This request is not valid", str(exception))


def forbidden(request: HttpRequest, exception: Exception) -> HttpResponse:
    return problem(request, 403, "Not allowed", str(exception))


def not_found(request: HttpRequest, exception: Exception) -> HttpResponse:
    detail = "There is no page at this address." if isinstance(exception, Resolver404) else str(exception)
    if detail.endswith("matches the given query."):
        detail = f"There is no such {detail.split()[1].lower()}. It may have been deleted."
    return problem(request, 404, "Not found", detail)


def server_error(request: HttpRequest) -> HttpResponse:
    detail = "The terminal that runs Rollyard shows the cause. `rollyard doctor` checks the installation."
    return _without_database(request, 500, "Something broke", detail)


class ExplainWrongMethod(MiddlewareMixin):
    """Django has no handler for status 405, and answers with an empty page."""

    def process_response(self, request: HttpRequest, response: HttpResponse) -> HttpResponse:
        if response.status_code != HTTPStatus.METHOD_NOT_ALLOWED or response.content:
            return response
        detail = f"This address takes only {response['Allow']} requests, such as those that its page's buttons send."
        explained = problem(request, 405, "Nothing was done", detail)
        explained["Allow"] = response["Allow"]
        return explained


class FullDisk(MiddlewareMixin):
    """Keeps the pages working on a full disk, so that people can cancel and delete runs to free it."""

    def process_request(self, request: HttpRequest) -> None:
        disk.make_room()

    def process_exception(self, request: HttpRequest, error: Exception) -> HttpResponse | None:
        if not isinstance(error, OSError | DatabaseError) or (cause := disk.cause_of(error)) is None:
            return None
        if isinstance(error, DatabaseError):
            disk.spend_reserve(whole=True)  # a large deletion needs more than a piece, and can then be sent again
        if request.path.startswith("/api/"):
            return JsonResponse({"detail": cause}, status=HTTPStatus.INSUFFICIENT_STORAGE)
        return _without_database(request, HTTPStatus.INSUFFICIENT_STORAGE, "There is no room to save this", cause)


@contextmanager
def refusal_as_message(request: HttpRequest) -> Iterator[None]:
    """If the block raises Refused, the next page shows why, and the view goes on after the block."""
    try:
        yield
    except Refused as error:
        messages.error(request, str(error))


@contextmanager
def field_errors(errors: dict[str, str]) -> Iterator[None]:
    """If the block raises BadParameters, `errors` gets its messages, and the view goes on to show the form again."""
    try:
        yield
    except BadParameters as error:
        errors.update(error.errors)


def problem(request: HttpRequest, status: int, title: str, detail: str, *, with_typed: bool = True) -> HttpResponse:
    if request.path.startswith("/api/"):
        return JsonResponse({"detail": detail}, status=status)
    context = {"title": title, "detail": detail, "form": UnsentForm.of(request) if with_typed else None}
    return render(request, "problem.html", context, status=status)


def _without_database(request: HttpRequest, status: int, title: str, detail: str) -> HttpResponse:
    """Leaves out the request's context, such as the user and the messages, because the database may be failing."""
    context = {"title": title, "detail": detail, "form": UnsentForm.of(request)}
    return HttpResponse(render_to_string("problem.html", context), status=status)
