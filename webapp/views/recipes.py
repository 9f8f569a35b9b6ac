"""The recipes that are set up."""

from django.http import HttpRequest, HttpResponse
from django.shortcuts import render
from django.views.decorators.http import require_safe

from jobs.recipes import config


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
