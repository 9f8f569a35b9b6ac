"""Form fields drawn from a pydantic model, which also validates them: there is no second copy of the rules."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import Any

from django.db.models import Q, QuerySet
from django.http import QueryDict
from pydantic import BaseModel

from jobs import encryption
from jobs.catalog import installations, outputs
from jobs.models import Benchmark, Checkpoint, Dataset, Output
from jobs.models.checkpoints import UNLOADABLE
from jobs.params import EXPERT, ZERO
from jobs.recipes import config
from jobs.recipes.presets import Preset
from policies.registry import presets

KEPT = ".kept"  # ends the name of a hidden field that holds a secret, encrypted
_KEPT_SECONDS = 24 * 3600
_MAX_SUGGESTIONS = 300
_EMPTY_ROWS = 3


@dataclass
class FormField:
    name: str  # with its prefix
    label: str
    widget: str  # text, lines, number, select, suggest, password, checkbox, checkboxes or weights
    value: Any
    help: str = ""
    advanced: bool = False
    error: str = ""
    options: list[tuple[str, str]] = field(default_factory=list)  # (value, description)
    # These are for a password box whose secret the page must not hold.
    placeholder: str = ""
    kept: str = ""  # from keep_secret
    cleared: bool = False

    @property
    def parameter(self) -> str:
        """Its name in the API and on the command line, where the label does not say it."""
        name = self.name.rpartition(".")[2]
        return "" if name.replace("_", " ") == self.label.lower() else name


@dataclass(frozen=True)
class Form:
    model: type[BaseModel]
    prefix: str = ""
    leave_out: Collection[str] = ()

    def read(self, data: QueryDict) -> dict[str, Any]:
        """The submitted values. An empty box means the default."""
        values: dict[str, Any] = {}
        for name, schema in self._schemas().items():
            key = self.prefix + name
            if schema.get("type") == "boolean":
                values[name] = key in data
            elif schema.get("type") == "array":
                values[name] = data.getlist(key)
            elif schema.get("type") == "object":
                pairs = zip_longest(data.getlist(key), data.getlist(f"{key}.weight"), fillvalue="")
                values[name] = [(chosen, weight.strip()) for chosen, weight in pairs if (chosen + weight).strip()]
            elif text := data.get(key, "").strip():
                values[name] = text
        return values

    def initial(self, query: QueryDict) -> dict[str, Any]:
        """Values suggested by a link to the form."""
        return {name: value for name, value in self.read(query).items() if self.prefix + name in query}

    def fields(self, values: Mapping[str, Any], errors: Mapping[str, str]) -> list[FormField]:
        found = []
        for name, schema in self._schemas().items():
            widget, options = _widget(schema)
            default = schema.get("default")
            if widget == "select" and default is None:
                options = [("", "Choose…" if "default" not in schema else "Default"), *options]
            value = values.get(name, "" if default is None else default)
            if widget == "password":
                value = ""
            if widget == "weights":
                value = [*(value.items() if isinstance(value, dict) else value), *[("", "")] * _EMPTY_ROWS]
            if widget in ("select", "checkboxes"):
                # A choice that is no longer offered stays, or the browser would send another in its place.
                offered = {str(option) for option, _ in options}
                chosen = value if isinstance(value, list | tuple) else [value]
                options = [*options, *((each, each) for each in chosen if each and str(each) not in offered)]
            found.append(
                FormField(
                    name=self.prefix + name,
                    label=schema["title"],
                    help=schema.get("description", ""),
                    widget=widget,
                    value=value,
                    advanced=schema.get("x-advanced", False),
                    error=errors.get(self.prefix + name, ""),
                    options=options,
                )
            )
        return found

    def section(self, values: Mapping[str, Any], errors: Mapping[str, str], title: str = "") -> dict[str, Any]:
        """For templates/parts/fieldsets.html."""
        fields = self.fields(values, errors)
        advanced = [each for each in fields if each.advanced]
        changed = any(
            each.error or each.value != default.value
            for each, default in zip(fields, self.fields({}, {}), strict=True)
            if each.advanced
        )
        basic = [each for each in fields if not each.advanced]
        return {"title": title, "basic": basic, "advanced": advanced, "open": changed}

    def _schemas(self) -> dict[str, dict[str, Any]]:
        properties = self.model.model_json_schema()["properties"]
        # An optional field is `anyOf` its type and null.
        return {
            name: {**schema.get("anyOf", [{}])[0], **schema}
            for name, schema in properties.items()
            if name not in self.leave_out and not ("const" in schema and name == "recipe")
        }


def keep_secret(secret: str, user_id: int) -> str:
    """Lets a refused form send a secret again, without the page holding it."""
    return encryption.encrypt(secret, f"form of user {user_id}")


def kept_secret(kept: str, user_id: int) -> str:
    return encryption.decrypt(kept, f"form of user {user_id}", _KEPT_SECONDS)


def _widget(schema: Mapping[str, Any]) -> tuple[str, list[tuple[str, str]]]:
    several = schema.get("type") == "array"
    if source := schema.get("x-choices"):
        if several:
            return "checkboxes", suggestions(source)
        if schema.get("type") == "object":
            return "weights", suggestions(source)
        if source in ("preset", "evaluation preset"):
            return "select", [(name, f"{name}: {text}") for name, text in suggestions(source)]
        return "select" if source == "layout" else "suggest", suggestions(source)
    if schema.get("format") == "password":
        return "password", []
    if names := [schema["const"]] if "const" in schema else (schema["items"] if several else schema).get("enum"):
        if several:
            return "checkboxes", [(name, "") for name in names]
        return "select", [(name, name.replace("_", " ")) for name in names]
    return {"boolean": "checkbox", "integer": "number", "number": "number"}.get(schema.get("type", ""), "text"), []


def _size_and_score(preset: Preset) -> str:
    tasks = Benchmark.objects.filter(name=preset.benchmark).values_list("tasks", flat=True).first()
    size = f"{len(tasks) * preset.episodes:,} episodes, " if tasks else ""
    score = f"published {preset.published.overall:g}%" if preset.published else "no published score"
    return size + score


def suggestions(source: str) -> list[tuple[str, str]]:
    if source == "preset":
        return [(name, preset.description) for name, (_, preset) in presets().items()]
    if source == "evaluation preset":
        return [(name, _size_and_score(preset)) for name, preset in config.load().presets.items()]
    if source == "layout":
        return [(name, name) for name in config.load().mappings]
    if source == "benchmark":
        usable = Benchmark.objects.filter(archived=False, simulator__in=installations.usable())
        benchmarks = sorted(usable, key=lambda b: (len(b.tasks) == 1 and b.built_in, b.name))
        return [(benchmark.name, benchmark.description) for benchmark in benchmarks]
    hidden: QuerySet[Any, Any]
    kind, hidden = Output.CHECKPOINT, Checkpoint.objects.filter(Q(archived=True) | UNLOADABLE).values_list("name")
    if source == "dataset":
        kind, hidden = Output.DATASET, Dataset.objects.filter(archived=True).values_list("name")
    newest = outputs.available(kind).exclude(name__in=hidden).order_by("-pk")[:_MAX_SUGGESTIONS]
    found = [(output.name, "" if output.ready else f"Being made by run {output.run_id}.") for output in newest]
    if source == "policy":
        return [
            *found,
            (EXPERT, "The simulator's scripted expert: an upper baseline."),
            (ZERO, "Does nothing: a lower baseline."),
        ]
    return found
