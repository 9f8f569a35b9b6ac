"""Refuses query parameters that a route does not know, since an ignored filter gives a wrong answer."""

from collections.abc import Callable
from functools import wraps
from typing import Any

from django.http import HttpRequest, HttpResponseBase, JsonResponse

from jobs.errors import BadParameters

_View = Callable[..., HttpResponseBase]


def known_parameters_only(view: _View) -> _View:
    """Wraps the `run` method of one of django-ninja's operations, or a plain view, which takes none."""
    models = getattr(getattr(view, "__self__", None), "models", ())
    known = [name for each in models if each.__ninja_param_source__ == "query" for name in each.__ninja_flatten_map__]
    advice = f"This route takes: {', '.join(known)}." if known else "This route takes none."

    @wraps(view)
    def checked(request: HttpRequest, *arguments: Any, **keywords: Any) -> HttpResponseBase:
        errors = {
            name: "Give it only once." if name in known else f"There is no such parameter. {advice}"
            for name, values in request.GET.lists()
            if name not in known or len(values) > 1
        }
        if errors:
            return JsonResponse({"detail": str(BadParameters(errors)), "errors": errors}, status=422)
        return view(request, *arguments, **keywords)

    return checked
