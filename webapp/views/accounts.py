"""Signing in, and the pages that anyone may see."""

import time
from http import HTTPStatus
from typing import Any

from django.contrib.auth import login
from django.contrib.auth.decorators import login_not_required
from django.contrib.auth.forms import AuthenticationForm
from django.contrib.auth.models import User
from django.contrib.auth.views import LoginView
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect, render
from django.urls import reverse
from django.utils import timezone
from django.utils.http import url_has_allowed_host_and_scheme
from django.views.decorators.cache import never_cache
from django.views.decorators.http import require_http_methods

from webapp import people, unsent
from webapp.models import SignInAttempt

LINK_USED_AT = "link_used_at"  # in the session


class _PasswordForm(AuthenticationForm):
    def clean_username(self) -> str:
        found = people.namesakes(name := self.cleaned_data["username"])
        return found[0].username if len(found) == 1 else name


class SignIn(LoginView):
    template_name = "sign_in.html"
    form_class = _PasswordForm

    def post(self, request: HttpRequest, *args: Any, **kwargs: Any) -> HttpResponse:
        name = people.folded(request.POST.get("username", ""))
        if (attempt := SignInAttempt.begin(name, request.META.get("REMOTE_ADDR", ""))) is None:
            return _ask_again(request, "throttled", 429)
        if (response := super().post(request, *args, **kwargs)).status_code == HTTPStatus.FOUND:
            attempt.delete()
        return response

    def get_context_data(self, **kwargs: Any) -> dict[str, Any]:
        return super().get_context_data(**kwargs) | {"unsent": unsent.waiting(self.request)}

    def get_default_redirect_url(self) -> str:
        return _first_page(self.request)


@login_not_required
@never_cache
@require_http_methods(["GET", "HEAD", "POST"])
def sign_in_by_link(request: HttpRequest, pk: int, code: str) -> HttpResponse:
    """Only a POST uses the link up, because chat previews and mail scanners open links too."""
    user = User.objects.filter(pk=pk, is_active=True).first()
    if user is not None and people.SignInLinks().check_token(user, code):
        if request.method != "POST":
            return render(request, "sign_in_by_link.html", {"invited": user})
        if User.objects.filter(pk=pk, last_login=user.last_login).update(last_login=timezone.now()):  # one of two wins
            login(request, user)
            request.session[LINK_USED_AT] = time.time()
            return redirect(_first_page(request))
    return redirect("home") if request.user.pk == pk else _ask_again(request, "stale_link", 403)


def stale_form(request: HttpRequest) -> HttpResponse:
    """For a sign-in form whose CSRF token is outdated, as it is after signing in from another tab."""
    if request.path != reverse("sign_in"):
        return redirect(request.path)
    if request.user.is_authenticated and request.user in people.namesakes(request.POST.get("username", "")):
        return redirect(_asked_page(request) or _first_page(request))
    return _ask_again(request, "stale_form", 403)


def _ask_again(request: HttpRequest, cause: str, status: int) -> HttpResponse:
    return render(request, "sign_in.html", {cause: True, "next": _asked_page(request)}, status=status)


def _asked_page(request: HttpRequest) -> str:
    page = request.POST.get("next", "")
    return page if page.startswith("/") and url_has_allowed_host_and_scheme(page, None) else ""


def _first_page(request: HttpRequest) -> str:
    return reverse("unsent" if unsent.waiting(request) else "home")
