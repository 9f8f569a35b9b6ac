"""One's own account, and the administrator's page of people and of what members may reach."""

from typing import Any

from django.contrib import messages
from django.contrib.auth import update_session_auth_hash
from django.contrib.auth.forms import PasswordChangeForm, SetPasswordForm
from django.contrib.auth.models import User
from django.core.exceptions import BadRequest
from django.db.models import Count
from django.http import HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404, redirect, render
from django.views.decorators.cache import never_cache
from django.views.decorators.http import require_http_methods

from jobs import reach
from jobs.errors import BadParameters
from jobs.models import Allowance
from webapp.access import member, member_named, needs, sign_in_path
from webapp.models import ApiToken, Role
from webapp.queries import whole_number

_ALLOWANCES = {
    "path": (
        "Server paths",
        "/data/robots",
        "To import datasets, checkpoints and results from. Links must stay within them.",
    ),
    "host": ("Hosts", "gpu-*.lab.example:8000", "Of policy, env and feature servers. Without a port, any."),
    "model": (
        "Models",
        "HuggingFaceTB/*",
        "On the Hugging Face Hub or at gs://. A model can bring code, so trust its maker.",
    ),
}


@needs(Role.VIEWER)
@never_cache
@require_http_methods(["GET", "HEAD", "POST"])
def account(request: HttpRequest) -> HttpResponse:
    user, action = member(request), request.POST.get("action")
    form = (PasswordChangeForm if user.has_usable_password() else SetPasswordForm)(
        user, request.POST if action == "password" else None
    )
    token = ApiToken.issue(user, request.POST.get("label", "").strip()) if action == "token" else None
    if action == "revoke":
        user.api_tokens.filter(pk=whole_number(request.POST.get("token", ""), "The token")).delete()
        messages.success(request, "The token no longer works.")
        return redirect("account")
    if form.is_valid():
        update_session_auth_hash(request, form.save())
        messages.success(request, "Your password is set, and your other sessions have ended.")
        return redirect("account")
    context = {"form": form, "new_token": token, "tokens": user.api_tokens.order_by("-pk")}
    return render(request, "people/account.html", context, status=422 if form.errors else 200)


@needs(Role.ADMINISTRATOR)
@never_cache
@require_http_methods(["GET", "HEAD", "POST"])
def access(request: HttpRequest) -> HttpResponse:
    context: dict[str, Any] = {}
    if request.method == "POST":
        try:
            if (invited := _change(request)) is None:
                return redirect("access")
            context = {"invited": invited, "link": request.build_absolute_uri(sign_in_path(invited))}
        except BadParameters as error:
            messages.error(request, " ".join(error.errors.values()))
            return redirect("access")
    people = User.objects.annotate(tokens=Count("api_tokens")).order_by("-is_active", "username")
    context |= {
        "people": [(each, Role.of(each)) for each in people],
        "roles": Role.values,
        "allowances": [
            (kind, *words, Allowance.objects.filter(kind=kind).order_by("pattern"))
            for kind, words in _ALLOWANCES.items()
        ],
    }
    return render(request, "people/access.html", context)


def _change(request: HttpRequest) -> User | None:
    """Returns the person to show a sign-in link for, if any."""
    action, role = request.POST.get("action", ""), request.POST.get("role", Role.MEMBER)
    if role not in Role.values:
        raise BadRequest("There is no such role.")
    if action in _ALLOWANCES:
        reach.allow(action, request.POST.get("pattern", ""))
        return None
    if action == "add":
        if User.objects.filter(username=(name := request.POST.get("name", "").strip())).exists():
            raise BadParameters({"name": f"There is already somebody named '{name}'."})
        return member_named(name, role)
    chosen = whole_number(request.POST.get("id", ""), "The record")
    if action == "disallow":
        Allowance.objects.filter(pk=chosen).delete()
        return None
    person = get_object_or_404(User, pk=chosen)
    if action == "link":
        return person
    if action == "revoke":
        person.api_tokens.all().delete()
    elif person == request.user:
        raise BadParameters({"id": "You cannot change your own access. Ask another administrator."})
    elif action in ("suspend", "restore"):
        User.objects.filter(pk=person.pk).update(is_active=action == "restore")
    else:
        Role(role).give(person)
    return None
