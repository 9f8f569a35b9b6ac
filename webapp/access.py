"""Who gets in, and to what. Every route needs a session or an API token unless it is marked `login_not_required`."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

from django.contrib.auth.middleware import LoginRequiredMiddleware
from django.contrib.auth.models import User
from django.contrib.auth.tokens import PasswordResetTokenGenerator
from django.core.exceptions import BadRequest, PermissionDenied, ValidationError
from django.http import HttpRequest, HttpResponse, HttpResponseBase, JsonResponse
from django.urls import reverse

from jobs.errors import BadParameters
from webapp.models import ApiToken, Role

View = TypeVar("View", bound=Callable[..., Any])

_NAME_THE_FIELD = ("/api/", "/launch/")  # these refuse a NUL by themselves
# Plotly writes inline styles.
_POLICY = (
    "default-src 'self'; style-src 'self' 'unsafe-inline'; img-src 'self' data: blob:; "
    "frame-ancestors 'none'; form-action 'self'; base-uri 'none'"
)


class SignInLinks(PasswordResetTokenGenerator):
    """A link's code covers the member's last sign-in, so it works once."""

    key_salt = "rollyard.sign-in-link"

    def _make_hash_value(self, user: Any, timestamp: int) -> str:
        return f"{user.pk}{user.password}{user.last_login}{timestamp}"  # Django's own drops the microseconds


def sign_in_path(user: User) -> str:
    return reverse("sign_in_by_link", args=[user.pk, SignInLinks().make_token(user)])


def member_named(name: str, role: str | None = None) -> User:
    """Creates the account if needed, with no password. A new one is a member's, except for `admin`."""
    if (user := User.objects.filter(username=name).first()) is None:
        try:
            User._meta.get_field("username").clean(name, None)
        except ValidationError as error:
            raise BadParameters({"user": " ".join(error.messages)}) from error
        user = User.objects.create_user(name, is_superuser=name == "admin")
    if role:
        Role(role).give(user)
    return user


def member(request: HttpRequest) -> User:
    return cast(User, request.user)


def needs(role: Role) -> Callable[[View], View]:
    """For every method. An unmarked view can be read by a viewer, and posted to by a member."""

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
            if (user := ApiToken.owner_of(token.strip())) is None:
                return _unauthorised("This API token is not valid.")
            request.user = user
            request._dont_enforce_csrf_checks = True  # type: ignore[attr-defined]  # no browser sends it by itself
        return None

    def process_view(self, request: HttpRequest, view_func: Callable[..., Any], *arguments: Any) -> Any:
        if (refusal := super().process_view(request, view_func, *arguments)) is not None:
            return refusal
        if getattr(view_func, "login_required", True):
            reading = request.method in ("GET", "HEAD", "OPTIONS")
            require(request, getattr(view_func, "least_role", Role.VIEWER if reading else Role.MEMBER))
        if not request.path.startswith(_NAME_THE_FIELD) and any(
            "\0" in "".join(values) for _, values in request.POST.lists()
        ):
            raise BadRequest("The form holds a NUL character.")
        return None

    def handle_no_permission(self, request: HttpRequest, view_func: Callable[..., Any]) -> Any:
        if request.path.startswith("/api/"):
            return _unauthorised("Send the header 'Authorization: Bearer TOKEN'. `rollyard token USER` prints one.")
        if "HX-Request" in request.headers:
            return HttpResponse(status=401, headers={"HX-Refresh": "true"})
        return super().handle_no_permission(request, view_func)


def content_security_policy(
    get_response: Callable[[HttpRequest], HttpResponseBase],
) -> Callable[[HttpRequest], HttpResponseBase]:
    def add_header(request: HttpRequest) -> HttpResponseBase:
        response = get_response(request)
        response.headers.setdefault("Content-Security-Policy", _POLICY)
        return response

    return add_header


def _unauthorised(detail: str) -> JsonResponse:
    return JsonResponse({"detail": detail}, status=401, headers={"WWW-Authenticate": "Bearer"})
