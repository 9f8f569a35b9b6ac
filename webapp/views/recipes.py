"""Bringing policies from outside: the recipes that are set up, and the form that registers a running server."""

from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect, render
from django.views.decorators.http import require_safe

from jobs import named_servers
from jobs.errors import BadParameters
from jobs.recipes import config
from webapp.access import member
from webapp.forms import Form
from webapp.views.launch import launch_page, members_form


@require_safe
def recipe_list(request: HttpRequest) -> HttpResponse:
    loaded = config.load()
    unused = {name: config.shipped(name) for name in config.SHIPPED if name not in loaded.recipes}
    context = {
        "recipes": loaded.recipes.values(),
        "errors": loaded.errors.values(),
        "unused": unused,
        "example": next((name for name in ("openpi", *unused) if name in unused), None),
        "file": config.path(),
    }
    return render(request, "library/recipes.html", context)


@members_form
def register_server(request: HttpRequest) -> HttpResponse:
    form, errors, values = Form(named_servers.ServerParams), {}, {}
    if request.method == "POST":
        values = form.read(request.POST)
        try:
            return redirect("checkpoint", named_servers.register(values, member(request)).pk)
        except BadParameters as error:
            errors = error.errors
    description = "Give a running policy server a name. It is then evaluated and ranked like a checkpoint."
    return launch_page(request, "register", description, [form.section(values, errors)], errors, button="Register")
