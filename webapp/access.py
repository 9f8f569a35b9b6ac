"""Who gets in, and to what. Every route needs a session or an API token unless it is marked `login_not_required`."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

from django.contrib.auth.middleware import LoginRequiredMiddleware
from django.contrib.auth.models import User
from django.contrib.auth.views import redirect_to_login
from django.core.exceptions import BadRequest, PermissionDenied
from django.http import HttpRequest, HttpResponse, HttpResponseBase, JsonResponse
from django.shortcuts import render
from django.urls import reverse
from django.utils.deprecation import MiddlewareMixin

from jobs.errors import BadParameters
from webapp import people, scopes, unsent
from webapp.models import ApiToken, Role

View = TypeVar("View", bound=Callable[..., Any])

_CHECK_NUL_THEMSELVES = ("/api/", "/launch/")  # their errors can name the field
# Plotly writes inline styles.
_CONTENT_SECURITY_POLICY = (
    "default-src 'self'; style-src 'self' 'unsafe-inline'; img-src 'self' data: blob:; "
    "frame-ancestors 'none'; form-action 'self'; base-uri 'none'"
)


def sign_in_path(user: User) -> str:
    return reverse("sign_in_by_link", args=[user.pk, people.SignInLinks().make_token(user)])


def member_named(name: str, role: str | None = None) -> User:
    """Creates the account if needed, with no password. A new one is a member's, except for `admin`."""
    if not (found := people.namesakes(name)):
        return people.add(name, role or (Role.ADMINISTRATOR if people.folded(name) == "admin" else Role.MEMBER))
    if len(found) > 1:
        raise BadParameters({"user": f"Spell the name exactly: {' or '.join(each.username for each in found)}."})
    if role:
        people.give_role(found[0], Role(role))
    return found[0]


def member(request: HttpRequest) -> User:
    return cast(User, request.user)


def needs(role: Role) -> Callable[[View], View]:
    """Sets the lowest role for every HTTP method. Without this, viewers may read a view and members may post to it.

    No limited token may open a view that has this mark.
    """

    def mark(view: View) -> View:
        view.least_role = role  # type: ignore[attr-defined]
        return view

    return mark


def require(request: HttpRequest, role: Role) -> None:
    if not (has := Role.of(member(request))).includes(role):
        raise PermissionDenied(f"This needs the role {role}, and yours is {has}. An administrator can change that.")


def role_context(request: HttpRequest) -> dict[str, Any]:
    user = getattr(request, "user", None)
    return {"role": Role.of(user) if user and user.is_authenticated else None}


class SignInRequired(LoginRequiredMiddleware):
    def process_request(self, request: HttpRequest) -> HttpResponse | None:
        if "\0" in request.path or any("\0" in value for _, values in request.GET.lists() for value in values):
            raise BadRequest("The address holds a NUL character.")  # which PostgreSQL cannot even compare
        scheme, _, token = request.headers.get("Authorization", "").partition(" ")
        if scheme.lower() == "bearer":
            if (found := ApiToken.find(token.strip())) is None:
                return _unauthorised("This API token is not valid.")
            request.user = found.user
            request.token_scopes = found.scopes  # type: ignore[attr-defined]
            request._dont_enforce_csrf_checks = True  # type: ignore[attr-defined]  # no browser sends it by itself
        return None

    def process_view(self, request: HttpRequest, view_func: Callable[..., Any], *arguments: Any) -> Any:
        if (refusal := super().process_view(request, view_func, *arguments)) is not None:
            return refusal
        if (limits := getattr(request, "token_scopes", None)) is not None:
            scopes.require(request, view_func, limits)
        if getattr(view_func, "login_required", True):
            reading = request.method in ("GET", "HEAD", "OPTIONS")
            require(request, getattr(view_func, "least_role", Role.VIEWER if reading else Role.MEMBER))
        if not request.path.startswith(_CHECK_NUL_THEMSELVES) and any(
            "\0" in "".join(values) for _, values in request.POST.lists()
        ):
            raise BadRequest("The form holds a NUL character.")
        if not request.path.startswith("/api/") and (form_id := request.POST.get("unsent")):
            unsent.forget(request, form_id)
        return None

    def handle_no_permission(self, request: HttpRequest, view_func: Callable[..., Any]) -> Any:
        if request.path.startswith("/api/"):
            return _unauthorised("Send the header 'Authorization: Bearer TOKEN'. `rollyard token USER` prints one.")
        if "HX-Request" in request.headers:
            return HttpResponse(status=401)  # the page reloads itself, unless somebody has typed into it
        return ask_to_sign_in(request)


def ask_to_sign_in(request: HttpRequest) -> HttpResponse:
    """Keeps a posted form until the sign-in. Its address may take only a POST, so the sign-in never redirects there."""
    if request.method != "POST":
        return redirect_to_login(request.get_full_path())
    form = unsent.UnsentForm.of(request)
    if not form.values:
        return redirect_to_login(form.page)
    if unsent.keep(request, form):
        return redirect_to_login(reverse("unsent"))
    context = {"title": "Your session has ended", "detail": "Nothing was done. Sign in, and try again.", "form": form}
    return render(request, "problem.html", context, status=403)


class ContentSecurityPolicy(MiddlewareMixin):
    def process_response(self, request: HttpRequest, response: HttpResponseBase) -> HttpResponseBase:
        response.headers.setdefault("Content-Security-Policy", _CONTENT_SECURITY_POLICY)
        return response


def _unauthorised(detail: str) -> JsonResponse:
    return JsonResponse({"detail": detail}, status=401, headers={"WWW-Authenticate": "Bearer"})
