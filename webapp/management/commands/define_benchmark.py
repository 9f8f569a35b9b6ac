import json
from typing import Any

from jobs.catalog import benchmarks
from jobs.errors import BadParameters, within
from jobs.launch import allowlist
from simulators.registry import simulators
from webapp.api.schemas import BenchmarkOut
from webapp.management.arguments import KeyValueCommand, naming_invisible, read_pairs, read_params

_CONFIG, _PROMPTS = "config.", "prompts."


class Command(KeyValueCommand):
    help = "Defines a benchmark and prints it as JSON. Exits with 2 if the parameters are bad."
    subject = "simulator"

    def keys_help(self) -> str:
        return _keys_help()

    def handle(self, *args: Any, **options: Any) -> None:
        entry = benchmarks.definable(options["simulator"])
        values = read_params(options["file"]) if options["file"] else {}
        if not isinstance(config := values.pop("config", {}), dict):
            raise BadParameters({"config": "This must be a map of the simulator's settings."})
        if not isinstance(prompts := values.setdefault("prompts", {}), dict):
            raise BadParameters({"prompts": "This must be a map from tasks to their prompts."})
        for key, value in read_pairs(options["settings_given"]).items():
            if key == "prompts":
                raise BadParameters({key: "Give each by its task, as in prompts.reach='touch the ball'."})
            if key.startswith(_PROMPTS):
                prompts[key.removeprefix(_PROMPTS)] = value
            else:
                (config if key.startswith(_CONFIG) else values)[key.removeprefix(_CONFIG)] = value
        for fields, model in ((values, benchmarks.Definition), (config, entry.config)):
            schemas = model.model_json_schema()["properties"]
            for key, value in fields.items():
                if isinstance(value, str) and schemas.get(key, {}).get("type") == "array":
                    fields[key] = [each.strip() for each in value.split(",") if each.strip()]
        with within("config"):
            allowlist.check(None, entry.config, config)
        with naming_invisible(values | {_CONFIG + key: value for key, value in config.items()}):
            benchmark = benchmarks.define(options["simulator"], values, config)
        self.stdout.write(BenchmarkOut.from_orm(benchmark).model_dump_json())


def _keys_help() -> str:
    models = {"Every benchmark": ("", benchmarks.Definition)} | {
        name: (_CONFIG, entry.config) for name, entry in simulators.loaded().items() if not entry.tunnelled
    }
    lines = ["Write a list as tasks=reach,push, and a prompt as prompts.reach=TEXT. In a file, config is a map."]
    for title, (prefix, model) in models.items():
        lines.append(f"\n{title}:")
        for key, field in model.model_fields.items():
            default = "required" if field.is_required() else json.dumps(field.default, default=str)
            lines.append(f"  {prefix + key:<24} {default:<11} {field.title or key}. {field.description or ''}")
    return "\n".join(lines).replace("%", "%%")
