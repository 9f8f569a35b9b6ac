"""Reads the administrator's recipes.toml. It is read at every use, so a change needs no restart."""

import os
import tomllib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from django.conf import settings
from pydantic import ValidationError

from episodes.registry import UnknownName
from jobs.errors import BadParameters
from jobs.params import Params, validate
from jobs.recipes.parameters import params_model
from jobs.recipes.presets import PRESETS, Preset
from jobs.recipes.schema import Recipe
from policies.serving.layouts import LAYOUTS
from rollyard import invisible
from rollyard.lfs import pointer_problem
from rollyard.policy.mapping import ObservationMapping

SHIPPED = {file.stem: file for file in sorted(Path(__file__).with_name("shipped").glob("*.toml"))}


@dataclass
class Config:
    recipes: dict[str, Recipe] = field(default_factory=dict)
    mappings: dict[str, ObservationMapping] = field(default_factory=LAYOUTS.copy)
    presets: dict[str, Preset] = field(default_factory=PRESETS.copy)
    errors: dict[str, str] = field(default_factory=dict)  # by table, or under "" for the whole file


def path() -> Path:
    return Path(os.environ.get("ROLLYARD_RECIPES") or settings.ROLLYARD_HOME / "recipes.toml").expanduser()


def load() -> Config:
    config = Config()
    if not path().exists() and not os.environ.get("ROLLYARD_RECIPES"):
        return config
    try:
        if problem := pointer_problem(path(), path()):
            return Config(errors={"": problem})
        text = invisible.plain_outside_quotes(path().read_text("utf-8-sig"))
        # A stored file may name a shim by the module that it had in Rollyard 0.1.
        tables = tomllib.loads(text.replace("policies.shims.", "rollyard.shims."))
    except (OSError, ValueError) as error:
        return Config(errors={"": f"Cannot read {path()}: {error}"})
    for section, entries in sorted(tables.items()):  # mappings come first, since the others name them
        if section not in ("mappings", "presets", "recipes") or not isinstance(entries, dict):
            known = "[recipes.NAME], [mappings.NAME] and [presets.NAME]"
            config.errors[section] = f"[{section}]: the file holds only {known} tables."
            continue
        for name, fields in entries.items():
            try:
                _add(config, section, name, fields)
            except (ValueError, UnknownName) as error:
                config.errors[f"{section}.{name}"] = f"[{section}.{name}]: {_in_words(error)}"
    return config


def find(name: Any, section: str) -> Recipe:
    """The recipe, which must have this section."""
    config = load()
    fitting = {each.name: each for each in config.recipes.values() if getattr(each, section)}
    if isinstance(name, str) and name in fitting:
        return fitting[name]
    if problem := config.errors.get(f"recipes.{name}") or config.errors.get(""):
        raise BadParameters({"recipe": f"The recipe '{name}' does not load. {problem}"})
    what = "a `policy` or [serve]" if section == "serve" else f"[{section}]"
    unknown = UnknownName(f"recipe with {what}", str(name), fitting)
    raise BadParameters({"recipe": f"{unknown} The Recipes page says how to add one."})


def find_mapping(name: str) -> ObservationMapping:
    config = load()
    if name not in config.mappings:
        problem = config.errors.get(f"mappings.{name}") or UnknownName("observation mapping", name, config.mappings)
        raise BadParameters({"layout": str(problem)})
    return config.mappings[name]


def find_preset(name: str) -> Preset:
    config = load()
    if name not in config.presets:
        problem = config.errors.get(f"presets.{name}") or config.errors.get("")
        raise BadParameters({"preset": problem or str(UnknownName("preset", name, config.presets))})
    return config.presets[name]


def shipped(name: str) -> dict[str, Any]:
    return _extended(tomllib.loads(SHIPPED[name].read_text("utf-8")))


def _add(config: Config, section: str, name: str, fields: Any) -> None:
    if not isinstance(fields, dict):
        raise ValueError("this should be a table")
    if section == "mappings":
        if name in LAYOUTS:
            raise ValueError("Rollyard has a mapping of this name, which stored results refer to")
        config.mappings[name] = ObservationMapping.model_validate(fields | {"name": name})
        return
    if section == "presets":
        if name in PRESETS:
            raise ValueError("Rollyard has a preset of this name")
        preset = Preset.model_validate({"title": name, **fields, "name": name})
        if preset.layout not in config.mappings:
            raise UnknownName("observation mapping", preset.layout, config.mappings)
        config.presets[name] = preset
        return
    whole = _extended({"extends": name, **fields} if name in SHIPPED else fields)
    recipe = Recipe.model_validate({"title": name, **whole, "name": name})
    if recipe.mapping not in config.mappings:
        raise UnknownName("observation mapping", recipe.mapping, config.mappings)
    optional = {key: each for key, each in recipe.parameters.items() if not each.required}
    validate(params_model(Params, recipe, optional), {"recipe": name})  # the defaults keep their own rules
    config.recipes[name] = recipe


def _extended(fields: dict[str, Any]) -> dict[str, Any]:
    if (parent := fields.pop("extends", None)) is None:
        return fields
    if str(parent) not in SHIPPED:
        raise UnknownName("shipped recipe", str(parent), SHIPPED)
    base = shipped(parent)
    if isinstance(serve := fields.get("serve"), dict) and "command" in serve:
        base.get("checkpoints", {}).pop("needs", None)  # those of the server that it replaces
    return _merged(base, fields)


def _merged(base: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """Tables are merged, and all else is replaced."""
    merged = base | changes
    for name, change in changes.items():
        if isinstance(base.get(name), dict) and isinstance(change, dict):
            merged[name] = _merged(base[name], change)
    return merged


def _in_words(error: Exception) -> str:
    if not isinstance(error, ValidationError):
        return str(error)
    causes = []
    for item in error.errors()[:3]:
        place = ".".join(str(part) for part in item["loc"] if "[" not in str(part))
        cause = item["msg"].removeprefix("Value error, ")
        if item["type"] == "tuple_type" and isinstance(item["input"], str):
            cause = "write a list of strings; Rollyard never uses a shell"
        causes.append(f"{place}: {cause}" if place else cause)
    return "; ".join(causes)
