"""Benchmarks: the built-in ones, which mirror the simulator registry, and finding one by name."""

from django.db import transaction

from episodes.registry import UnknownName
from jobs.errors import BadParameters
from jobs.models import Benchmark
from simulators.registry import Suite, simulators


def sync_built_ins() -> None:
    """Gives every suite and every task of every simulator a record."""
    stored = {benchmark.name: benchmark for benchmark in Benchmark.objects.all()}
    changed = {}
    for simulator, entry in simulators.load_all()[0].items():
        single_tasks = {task: Suite((task,), f"{prompt.capitalize()}.") for task, prompt in entry.tasks.items()}
        config = entry.config().model_dump(mode="json")
        for short_name, suite in (single_tasks | dict(entry.suites)).items():
            name = f"{simulator}/{short_name}"
            fields = {
                "simulator": simulator,
                "config": config,
                "tasks": list(suite.tasks),
                "description": suite.description,
                "max_steps": suite.max_steps,
                "built_in": True,
            }
            old = stored.get(name)
            if old is None or (old.built_in and any(getattr(old, key) != value for key, value in fields.items())):
                changed[name] = fields
    if changed:
        with transaction.atomic():
            for name, fields in changed.items():
                Benchmark.objects.update_or_create(name=name, defaults=fields)


def find(name: str) -> Benchmark:
    if benchmark := Benchmark.objects.filter(name=name).first():
        return benchmark
    raise BadParameters(
        {"benchmark": str(UnknownName("benchmark", name, Benchmark.objects.values_list("name", flat=True)))}
    )
