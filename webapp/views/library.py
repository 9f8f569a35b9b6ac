"""The library's pages: checkpoints, benchmarks, simulators and recipes."""

from typing import Any
from urllib.parse import urlencode

from django.contrib import messages
from django.db.models import Count
from django.http import Http404, HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404, redirect, render
from django.views.decorators.http import require_POST, require_safe

from jobs.catalog import benchmarks, installations
from jobs.errors import BadParameters, within
from jobs.kind import template_of
from jobs.launch import allowlist, launching
from jobs.models import Benchmark, Checkpoint
from jobs.models.episodes import UNPERTURBED
from jobs.recipes import config
from jobs.results import against_parent, cached_boards
from jobs.serving.source import source_of
from simulators.registry import simulators
from webapp.access import member
from webapp.forms import Form, FormField
from webapp.listings import EPISODES, RUNS
from webapp.views.launch import members_form
from webapp.views.problems import field_errors


@require_safe
def checkpoint_page(request: HttpRequest, pk: int) -> HttpResponse:
    checkpoint = get_object_or_404(Checkpoint, pk=pk)
    runs = list(RUNS.records().filter(checkpoint=checkpoint, archived=False).order_by("-pk"))
    tested = {run.benchmark: None for run in runs if run.spec.ranked and run.split == "test" and run.benchmark}
    leaderboard_rows = [
        {"benchmark": benchmark, "board": board, "row": row}
        for benchmark, boards in cached_boards.boards_of(tested).items()
        for board in boards
        for row in board.rows
        if row.checkpoint_id == checkpoint.pk
    ]
    firsts = EPISODES.records().filter(UNPERTURBED, run__checkpoint=checkpoint, index=0)
    context = {
        "checkpoint": checkpoint,
        "source": (source := source_of(checkpoint)),
        "runs": [run for run in runs if not run.spec.stresses],
        "stress_tests": [run for run in runs if run.spec.stresses],
        "other_data": [dataset for dataset in checkpoint.learnt_from.all() if dataset != checkpoint.dataset],
        "leaderboard_rows": leaderboard_rows,
        "episodes": firsts.order_by("-run_id", "item_id")[:6],
    }
    if checkpoint.needs_parent and checkpoint.parent:
        maker = checkpoint.dataset.run if checkpoint.dataset else None
        both = {"policies": [checkpoint.name, checkpoint.parent.name], "benchmark": (maker and maker.benchmark) or ""}
        context |= {
            "parent_tests": against_parent.paired_tests_with_parent(checkpoint),
            "sweep_with_base": urlencode(both, doseq=True),
        }
    elif checkpoint.parent and "reinforced" in checkpoint.info.lineage:
        benchmark = checkpoint.info.lineage["reinforced"]["params"].get("benchmark", "")
        sweep = urlencode({"policies": [checkpoint.name, checkpoint.parent.name], "benchmarks": benchmark}, doseq=True)
        context |= {"parent_tests": against_parent.paired_tests_with_parent(checkpoint), "sweep_with_start": sweep}
    return render(request, template_of(source, source.page, "library/checkpoint.html"), context)


@members_form
def define_benchmark(request: HttpRequest, simulator: str) -> HttpResponse:
    entry = simulators.loaded().get(simulator)
    if entry is None:
        raise Http404(f"There is no simulator named '{simulator}'.")
    if entry.tunnelled:
        return render(request, "library/serve_env.html")
    rules, view = Form(benchmarks.Definition, leave_out=["tasks", "prompts"]), Form(entry.config, "config.")
    values: dict[str, Any] = {}
    settings: dict[str, Any] = {}
    errors: dict[str, str] = {}
    if request.method == "POST":
        values, settings = rules.read(request.POST), view.read(request.POST)
        values |= {"tasks": request.POST.getlist("tasks"), "prompts": request.POST.get("prompts", "")}
        with field_errors(errors):
            with within("config"):
                allowlist.check(member(request), entry.config, settings)
            return redirect("leaderboard", benchmarks.define(simulator, values, settings, member(request)).pk)
    tasks = FormField("tasks", "Tasks", "checkboxes", values.get("tasks", []), options=list(entry.tasks.items()))
    tasks.error = errors.get("tasks", "")
    prompts = FormField("prompts", "Prompts", "lines", values.get("prompts", ""), error=errors.get("prompts", ""))
    prompts.help = "Optional. A line such as 'reach: touch the ball' replaces the simulator's prompt for that task."
    named = rules.section(values, errors, "Name and rules")
    sections = [
        named | {"advanced": [prompts], "open": bool(prompts.value)},
        *([] if entry.tasks_of else [{"title": "What to solve", "basic": [tasks]}]),
        view.section(settings, errors, "What to solve" if entry.tasks_of else "What policies see"),
    ]
    context = {"simulator": entry.title, "sections": sections, "errors": errors}
    return render(request, "library/define_benchmark.html", context, status=422 if errors else 200)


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
def install_simulator(request: HttpRequest, simulator: str) -> HttpResponse:
    try:
        return redirect("run", launching.launch("install", {"simulator": simulator}, owner=member(request)).pk)
    except BadParameters as error:
        messages.error(request, str(error))
        return redirect("simulators")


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
