"""Signing in, and the pages that anyone may see."""

import unicodedata
from http import HTTPStatus
from typing import Any

from django.contrib.auth import login
from django.contrib.auth.decorators import login_not_required
from django.contrib.auth.models import User
from django.contrib.auth.views import LoginView
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect, render
from django.views.decorators.http import require_GET

from webapp.access import SignInLinks
from webapp.models import SignInAttempt


class SignIn(LoginView):
    template_name = "sign_in.html"

    def post(self, request: HttpRequest, *args: Any, **kwargs: Any) -> HttpResponse:
        name = unicodedata.normalize("NFKC", request.POST.get("username", "").strip())  # as the form reads it
        if (attempt := SignInAttempt.begin(name, request.META.get("REMOTE_ADDR", ""))) is None:
            return render(request, "sign_in.html", {"throttled": True}, status=429)
        if (response := super().post(request, *args, **kwargs)).status_code == HTTPStatus.FOUND:
            attempt.delete()
        return response


@login_not_required
@require_GET
def sign_in_by_link(request: HttpRequest, pk: int, code: str) -> HttpResponse:
    user = User.objects.filter(pk=pk, is_active=True).first()
    if user is not None and SignInLinks().check_token(user, code):
        login(request, user)
    elif not request.user.is_authenticated:
        return render(request, "sign_in.html", {"stale_link": True}, status=403)
    return redirect("home")
