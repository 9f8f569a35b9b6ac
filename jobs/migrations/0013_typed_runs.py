"""Stores each run's variant, requirements as values, and what each unfinished checkpoint will be."""

from typing import Any

from django.db import migrations, models

import jobs.models.requirements

_VARIANTS = {"train": ("vlm", "recipe"), "evaluate": ("results", "recipe"), "register": ("recipe",)}  # the last wins
_BACKENDS = {"tiny": "flow", "small": "flow", "base": "flow", "act": "act"}


def store_variants(apps: Any, schema_editor: Any) -> None:
    for kind, parameters in _VARIANTS.items():
        for name in parameters:
            apps.get_model("jobs", "Run").objects.filter(kind=kind, params__has_key=name).update(variant=name)


def _requirement(phrase: str) -> list[str]:
    if phrase == "a renderer":
        return ["renderer", ""]
    for category in ("simulator", "recipe", "back end"):
        if phrase.startswith(f"the {category} "):
            return [category, phrase.removeprefix(f"the {category} ")]
    return ["package", phrase]


def read_requirements(apps: Any, schema_editor: Any) -> None:
    for model, column in (("Run", "requires"), ("Worker", "capabilities")):
        records = apps.get_model("jobs", model).objects
        for pk, phrases in list(records.exclude(**{column: []}).values_list("pk", column)):
            records.filter(pk=pk).update(**{column: list(map(_requirement, phrases))})


def _native(backend: str, params: dict[str, Any], horizon: int | None, execute: int | None) -> dict[str, Any]:
    model = {name: params.get(name) for name in ("preset", "state_encoding") if params}
    return {"source": "native", "backend": backend, "horizon": horizon, "execute": execute, "model": model}


def _promise(apps: Any, run: Any) -> dict[str, Any]:
    params = run.params if run else {}
    if run and run.kind == "correct":
        return {"source": "correction", "base_name": params["policy"]}
    if run and run.kind == "reinforce":
        start = apps.get_model("jobs", "Checkpoint").objects.filter(name=params["policy"]).first()
        output = apps.get_model("jobs", "Output").objects.filter(kind="checkpoint", name=params["policy"]).first()
        if start is None:
            promise = (output and output.policy) or _promise(apps, None)
        elif (info := start.info)["backend"] == "controller":
            promise = {"source": "controller", "adapter": info["adapter"]}
        else:
            promise = _native(info["backend"], info["lineage"].get("params"), info.get("horizon"), info.get("execute"))
        return promise | ({"adapter": True} if params.get("lora_rank") and promise["source"] == "controller" else {})
    if params.get("recipe"):
        return {"source": "recipe", "recipe": params["recipe"]}
    if "vlm" in params:
        return {"source": "controller"}
    backend = _BACKENDS.get(params.get("preset", ""), "")  # a plug-in's is known once the checkpoint exists
    return _native(backend, params, 16 if backend else None, 8 if backend else None)


def store_promises(apps: Any, schema_editor: Any) -> None:
    for output in list(apps.get_model("jobs", "Output").objects.filter(kind="checkpoint", ready=False).order_by("pk")):
        output.policy = _promise(apps, output.run)
        output.save(update_fields=["policy"])


class Migration(migrations.Migration):
    dependencies = [("jobs", "0012_erase_plain_api_keys")]

    operations = [
        migrations.AddField("run", "variant", models.CharField(blank=True, max_length=40)),
        migrations.AddField("output", "policy", models.JSONField(default=dict)),
        migrations.RenameModel("Allowance", "AllowlistEntry"),
        migrations.RenameField("ranking", "stamp", "cache_key"),
        migrations.RenameField("worker", "offers", "capabilities"),
        migrations.RunPython(store_variants),
        migrations.RunPython(read_requirements),
        migrations.RunPython(store_promises),
        migrations.SeparateDatabaseAndState(
            state_operations=[
                migrations.AlterField("run", "requires", jobs.models.requirements.RequirementsField(default=list)),
                migrations.AlterField("worker", "capabilities", jobs.models.requirements.RequirementsField(default=list)),
                migrations.RenameField("checkpoint", "info", "info_json"),
                migrations.AlterField("checkpoint", "info_json", models.JSONField(db_column="info")),
            ]
        ),
    ]
