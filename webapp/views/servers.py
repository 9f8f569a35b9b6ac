"""The forms that register a running policy server, and that edit one."""

from typing import Any

from django.contrib import messages
from django.http import Http404, HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404, redirect, render

from jobs import encryption
from jobs.errors import BadParameters
from jobs.launch import registered_servers
from jobs.models import Checkpoint
from jobs.models.checkpoints import ServerInfo
from webapp.access import member
from webapp.forms import KEPT, Form, keep_secret, kept_secret
from webapp.views.launch import launch_page, members_form
from webapp.views.problems import field_errors

_NEW = Form(registered_servers.ServerParams)
_EDIT = Form(registered_servers.ServerEdit)


@members_form
def register_server(request: HttpRequest) -> HttpResponse:
    errors, values = dict[str, str](), {}
    if request.method == "POST":
        values = _NEW.read(request.POST)
        with field_errors(errors):
            _read_key(request, values)
            return redirect("checkpoint", registered_servers.register(values, member(request)).pk)
    description = "Give a running policy server a name. It is then evaluated and ranked like a checkpoint."
    section = _section(request, _NEW, values, errors)
    return launch_page(request, "register", description, [section], errors, button="Register")


@members_form
def edit_server(request: HttpRequest, pk: int) -> HttpResponse:
    server = get_object_or_404(Checkpoint, pk=pk)
    if not isinstance(server.info, ServerInfo):
        raise Http404(f"{server} is not a registered server.")
    errors, changes = dict[str, str](), {}
    if request.method == "POST":
        values = _EDIT.read(request.POST)
        seen = {name: request.POST.get(f"{name}.seen", now) for name, now in registered_servers.as_text(server).items()}
        changes = {name: values.get(name) for name in registered_servers.SETTINGS if values.get(name, "") != seen[name]}
        changes |= {name: values[name] for name in ("api_key", "same_model") if name in values}
        with field_errors(errors):
            _read_key(request, changes)
            registered_servers.edit(server, changes, member(request), seen)
            messages.success(request, "Saved.")
            return redirect("checkpoint", pk)
    stored = registered_servers.as_text(server)
    shown = {name: stored[name] for name in registered_servers.SETTINGS} | changes
    section = _section(request, _EDIT, {name: value or "" for name, value in shown.items()}, errors, server)
    if not registered_servers.has_results(server):
        section["basic"] = [field for field in section["basic"] if field.name != "same_model"]
    context = {"server": server, "seen": stored, "sections": [section], "errors": errors}
    return render(request, "library/edit_server.html", context, status=422 if errors else 200)


def _read_key(request: HttpRequest, values: dict[str, Any]) -> None:
    """With an empty box, the key is the one that a refused form kept, or None if that was asked for."""
    if "api_key" in values:
        return
    if "api_key.none" in request.POST:
        values["api_key"] = None
    elif kept := request.POST.get(f"api_key{KEPT}"):
        try:
            values["api_key"] = kept_secret(kept, member(request).pk)
        except encryption.Undecryptable as error:
            raise BadParameters({"api_key": "The key that you typed is no longer held. Type it again."}) from error


def _section(
    request: HttpRequest, form: Form, values: dict[str, Any], errors: dict[str, str], server: Checkpoint | None = None
) -> dict[str, Any]:
    section = form.section(values, errors)
    key = next(field for field in section["basic"] if field.name == "api_key")
    if values.get("api_key"):
        key.kept, key.placeholder = keep_secret(values["api_key"], member(request).pk), "The key that you typed is kept"
    elif server and server.encrypted_api_key:
        key.placeholder, key.cleared = "The stored key is kept", "api_key.none" in request.POST
    return section
