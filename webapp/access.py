"""Who gets in. Every route needs a session or an API token unless it is marked `login_not_required`."""

from collections.abc import Callable
from typing import Any, cast

from django.contrib.auth.middleware import LoginRequiredMiddleware
from django.contrib.auth.models import User
from django.contrib.auth.tokens import PasswordResetTokenGenerator
from django.core.exceptions import ValidationError
from django.core.management import CommandError
from django.http import HttpRequest, HttpResponse, HttpResponseBase, JsonResponse
from django.urls import reverse

from webapp.models import ApiToken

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


def member_named(name: str) -> User:
    """For commands: creates the member if needed, with no password."""
    if user := User.objects.filter(username=name).first():
        return user
    try:
        User._meta.get_field("username").clean(name, None)
    except ValidationError as error:
        raise CommandError(f"user: {' '.join(error.messages)}", returncode=2) from error
    return User.objects.create_user(name)


def member(request: HttpRequest) -> User:
    return cast(User, request.user)


class SignInRequired(LoginRequiredMiddleware):
    def process_request(self, request: HttpRequest) -> HttpResponse | None:
        scheme, _, token = request.headers.get("Authorization", "").partition(" ")
        if scheme.lower() == "bearer":
            if (user := ApiToken.owner_of(token.strip())) is None:
                return _unauthorised("This API token is not valid.")
            request.user = user
            request._dont_enforce_csrf_checks = True  # type: ignore[attr-defined]  # no browser sends it by itself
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
