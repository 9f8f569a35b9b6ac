"""One's own account, and the administrator's page with the people and the allowlist."""

import time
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

from jobs.errors import BadParameters
from jobs.launch import allowlist
from jobs.models import AllowlistEntry
from webapp import people
from webapp.access import member, needs, sign_in_path
from webapp.models import ApiToken, Role, Scope
from webapp.queries import whole_number
from webapp.views.accounts import LINK_USED_AT
from webapp.views.launch import form_page
from webapp.views.problems import field_errors

_RESET_SECONDS = 3600  # after a sign-in by link, in which the old password is not needed
_ALLOWLISTS = {  # kind → title, example, help
    "path": ("Server paths", "/data/robots", "Members may import from these folders. Links must stay inside them."),
    "host": ("Hosts", "gpu-*.lab.example:8000", "Members may use servers on these hosts. No port means any port."),
    "model": ("Models", "HuggingFaceTB/*", "Members may load these from Hugging Face or gs://. A model can run code."),
}


@needs(Role.VIEWER)
@never_cache
@form_page
def account(request: HttpRequest) -> HttpResponse:
    user, action = member(request), request.POST.get("action")
    just_used_link = time.time() - request.session.get(LINK_USED_AT, 0) < _RESET_SECONDS
    form = (PasswordChangeForm if user.has_usable_password() and not just_used_link else SetPasswordForm)(
        user, request.POST if action == "password" else None
    )
    offered = list(Scope) if Role.of(user).includes(Role.MEMBER) else [Scope.READ]
    chosen = request.POST.getlist("scopes") if "rights" in request.POST else offered
    token, errors = None, dict[str, str]()
    if action == "token":
        with field_errors(errors):
            scopes = None if request.POST.get("rights") == "unlimited" else chosen
            token = ApiToken.issue(user, request.POST.get("label", "").strip(), scopes)
    if action == "revoke":
        user.api_tokens.filter(pk=whole_number(request.POST.get("token", ""), "The token")).delete()
        messages.success(request, "The token no longer works.")
        return redirect("account")
    if form.is_valid():
        form.save(commit=False).save(update_fields=["password"])  # the whole row could undo a suspension
        update_session_auth_hash(request, user)
        request.session.pop(LINK_USED_AT, None)
        messages.success(request, "Your password is set, and your other sessions have ended.")
        return redirect("account")
    context = {
        "form": form,
        "new_token": token,
        "tokens": user.api_tokens.order_by("-pk"),
        "scopes": offered,
        "errors": errors,
    }
    return render(request, "people/account.html", context, status=422 if form.errors or errors else 200)


@needs(Role.ADMINISTRATOR)
@never_cache
@form_page
def access(request: HttpRequest) -> HttpResponse:
    context: dict[str, Any] = {}
    if request.method == "POST":
        try:
            if (invited := _change(request)) is None:
                return redirect("access")
            context = {"invited": invited, "link": request.build_absolute_uri(sign_in_path(invited))}
        except BadParameters as error:
            messages.error(request, " ".join(error.errors.values()))
            context = {"refused": request.POST}
    everybody = User.objects.annotate(tokens=Count("api_tokens")).order_by("-is_active", "username")
    sessions = people.sessions_by_user()
    context |= {
        "people": [(each, Role.of(each), len(sessions.get(each.pk, []))) for each in everybody],
        "roles": Role.values,
        "allowlists": [
            (kind, *words, AllowlistEntry.objects.filter(kind=kind).order_by("pattern"))
            for kind, words in _ALLOWLISTS.items()
        ],
    }
    return render(request, "people/access.html", context, status=422 if "refused" in context else 200)


def _change(request: HttpRequest) -> User | None:
    """Returns the person to show a sign-in link for, if any."""
    action = request.POST.get("action", "role")
    if action in _ALLOWLISTS:
        allowlist.allow(action, request.POST.get("pattern", ""))
        return None
    if action == "add":
        return people.add(request.POST.get("name", ""), _role(request.POST.get("role", Role.MEMBER)))
    chosen = whole_number(request.POST.get("id", ""), "The record")
    if action == "disallow":
        AllowlistEntry.objects.filter(pk=chosen).delete()
        return None
    person = get_object_or_404(User, pk=chosen)
    if action == "link":
        return people.require_active(person)
    if person == request.user and action in ("role", "suspend"):
        raise BadParameters({"id": "You cannot change your own access. Ask another administrator."})
    messages.success(request, _act_on_person(request, action, person))
    return None


def _role(name: str) -> Role:
    if name not in Role.values:
        raise BadRequest("There is no such role.")
    return Role(name)


def _act_on_person(request: HttpRequest, action: str, person: User) -> str:
    """Returns the message to show."""
    name, was_administrator = person.username, person.is_superuser
    match action:
        case "role":
            people.give_role(person, role := _role(request.POST.get("role", "")))
            demoted = was_administrator and not person.is_superuser
            others = " Everybody's unused links have ended, since an administrator can make them." if demoted else ""
            return f"{name} now has the role {role}.{others}"
        case "end_sessions":
            people.end_sessions(person, but=request.session.session_key)
            return "Your other sessions have ended." if person == request.user else f"{name} is signed out."
        case "cancel_links":
            people.cancel_links(person)
            return f"The sign-in links made for {name} so far no longer work."
        case "revoke":
            person.api_tokens.all().delete()
            return f"The API tokens of {name} no longer work."
        case "suspend":
            people.suspend(person)
            ended = f"{name} is suspended. Their sessions, links and tokens have ended for good."
            others = " So have everybody's unused links, since an administrator can make them."
            return ended + others if was_administrator else ended
        case "restore":
            people.restore(person)
            return f"{name} can sign in again, with their password or a new link."
    raise BadRequest("This page has no such action.")
