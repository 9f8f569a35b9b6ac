"""The Simulators page: what is installed, and the button that installs the rest."""

from django.contrib import messages
from django.db.models import Count
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect, render
from django.views.decorators.http import require_POST, require_safe

from jobs.catalog import installations
from jobs.errors import BadParameters
from jobs.launch import launching
from jobs.models import Benchmark
from simulators.registry import simulators
from webapp.access import member


@require_safe
def simulator_list(request: HttpRequest) -> HttpResponse:
    entries, broken = simulators.load_all()
    counts = dict(Benchmark.objects.filter(archived=False).values_list("simulator").annotate(Count("id")))
    rows = [
        {
            "name": name,
            "entry": entry,
            "usable": installations.is_usable(name),
            "run": installations.latest_install(name),
            "benchmarks": counts.get(name, 0),
        }
        for name, entry in entries.items()
    ]
    return render(request, "library/simulators.html", {"rows": rows, "broken": broken})


@require_POST
def install(request: HttpRequest, simulator: str) -> HttpResponse:
    try:
        return redirect("run", launching.launch("install", {"simulator": simulator}, owner=member(request)).pk)
    except BadParameters as error:
        messages.error(request, str(error))
        return redirect("simulators")
