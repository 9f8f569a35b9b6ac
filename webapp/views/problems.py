"""Error pages that say what happened and what to do."""

from collections.abc import Callable
from http import HTTPStatus

from django.http import HttpRequest, HttpResponse, JsonResponse
from django.shortcuts import render
from django.template.loader import render_to_string
from django.urls import Resolver404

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
    context = {"title": "Something broke", "detail": detail, "form": UnsentForm.of(request)}
    return HttpResponse(render_to_string("problem.html", context), status=500)


def explain_wrong_method(get_response: Callable[[HttpRequest], HttpResponse]) -> Callable[[HttpRequest], HttpResponse]:
    """A middleware, since Django has no handler for 405 and answers with an empty page."""

    def explain(request: HttpRequest) -> HttpResponse:
        response = get_response(request)
        if response.status_code != HTTPStatus.METHOD_NOT_ALLOWED or response.content:
            return response
        detail = f"This address takes only {response['Allow']} requests, such as those that its page's buttons send."
        explained = problem(request, 405, "Nothing was done", detail)
        explained["Allow"] = response["Allow"]
        return explained

    return explain


def problem(request: HttpRequest, status: int, title: str, detail: str, *, with_typed: bool = True) -> HttpResponse:
    if request.path.startswith("/api/"):
        return JsonResponse({"detail": detail}, status=status)
    context = {"title": title, "detail": detail, "form": UnsentForm.of(request) if with_typed else None}
    return render(request, "problem.html", context, status=status)
