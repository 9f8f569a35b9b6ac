"""What a limited token may do. Whatever is not granted here is refused, and its owner's role applies as well."""

import json
from collections.abc import Callable, Collection
from typing import Any

from django.core.exceptions import PermissionDenied
from django.http import HttpRequest

from episodes.registry import UnknownName
from jobs.kind import choose_variant
from jobs.models import Run
from webapp.models import Scope

# The first word of a route below /api/v1/.
_PREFIXES = {"trainings": Scope.LOG, **dict.fromkeys(("evaluations", "environments", "pushes"), Scope.EVALUATE)}
# Routes, as Django matched them, by which a token follows a run of its owner's.
_RUN = "api/v1/runs/<int:run_id>"
_FOLLOWING = {_RUN, f"{_RUN}/log", f"{_RUN}/metrics", f"{_RUN}/provenance"}


def require(request: HttpRequest, view: Callable[..., Any], scopes: Collection[str]) -> None:
    granting = _scopes_that_allow(request, view)
    if granting.isdisjoint(scopes):
        needed = f"the scope {' or '.join(sorted(granting))}" if granting else "an unlimited token"
        raise PermissionDenied(
            f"This token is limited to: {', '.join(scopes)}. This needs {needed}. The Account page makes tokens."
        )


def _scopes_that_allow(request: HttpRequest, view: Callable[..., Any]) -> set[Scope]:
    assert request.resolver_match is not None
    route, run_id = request.resolver_match.route, request.resolver_match.kwargs.get("run_id")
    prefix = route.removeprefix("api/v1/").partition("/")[0] if route.startswith("api/v1/") else ""
    by_prefix = {_PREFIXES[prefix]} if prefix in _PREFIXES else set()
    if hasattr(view, "least_role"):  # a form, one's account, or an administrator's page
        return set()
    if request.method in ("GET", "HEAD"):
        if route == "api/v1/version" or not getattr(view, "login_required", True):
            return set(Scope)
        following = {Scope.LOG, Scope.EVALUATE} if route in _FOLLOWING else by_prefix
        return {Scope.READ, *following} if following and _is_own(request, run_id) else {Scope.READ}
    if route == "api/v1/runs":
        return {Scope.EVALUATE} if _launches_an_evaluation(request) else set()
    if route == f"{_RUN}/cancel":
        return {Scope.EVALUATE} if _is_own(request, run_id) else set()
    return by_prefix  # those routes check whose run or benchmark it is


def _is_own(request: HttpRequest, run_id: int | None) -> bool:
    return run_id is not None and Run.objects.filter(pk=run_id, owner=request.user.pk).exists()


def _launches_an_evaluation(request: HttpRequest) -> bool:
    try:
        body = json.loads(request.body)
        return choose_variant(body["kind"], body.get("params", {}))[1].evaluates
    except (ValueError, KeyError, TypeError, RecursionError, UnknownName):
        return False
