"""What the kinds that have a variant for recipes share."""

import os
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from django.urls import reverse

from jobs.errors import BadParameters, blaming
from jobs.recipes import config, contents
from jobs.recipes.mappings import as_trained
from jobs.recipes.schema import Recipe, Training
from rollyard import lfs
from rollyard.policy.mapping import MappingError, ObservationMapping
from rollyard.specs import Specs


def recipe_forms(kind: str, section: str) -> list[tuple[str, str]]:
    """The label and the address of a launch form for each recipe that has this section."""
    recipes = [each for each in config.load().recipes.values() if getattr(each, section)]
    titles, address = Counter(each.title for each in recipes), reverse("launch", args=[kind])
    return [(each.title if titles[each.title] == 1 else each.name, f"{address}?recipe={each.name}") for each in recipes]


def mapping_for(
    recipe: Recipe, params: Mapping[str, Any], specs: Specs | None, training: Training | None = None
) -> ObservationMapping:
    """The observation mapping to use. Raises BadParameters if it does not fit the training data."""
    mapping = config.find_mapping(params.get("layout") or recipe.mapping)
    if specs is not None:
        with blaming("layout" if "layout" in params else "dataset", MappingError):
            if training:
                mapping = as_trained(training, mapping, specs)
            mapping.fitted(specs)
    return mapping


def located(text: str, parameter: str, *, or_file: bool = False) -> Path:
    path = Path(os.path.abspath(os.path.expanduser(text)))
    if os.path.isdir(path) or (or_file and os.path.isfile(path)):
        return path
    problem = f"There is no {'file or ' if or_file else ''}folder {path} on the server."
    with blaming(parameter, OSError):
        if os.path.isfile(path):
            problem = lfs.pointer_problem(path, path) or f"{path} is a file. Give a folder, and unpack a zip first."
        elif os.path.islink(path):
            problem = contents.link_problem(path) or problem
    raise BadParameters({parameter: problem})


def refuse_pointers(recipe: Recipe, values: Mapping[str, Any]) -> None:
    """Free text that is a full path names what the trainer will load, such as its initial weights."""
    for name, parameter in recipe.parameters.items():
        if parameter.type == "text" and not parameter.pattern and os.path.isabs(text := values.get(name) or ""):
            with blaming(name, OSError):
                problem = lfs.pointer_within(Path(text), contents.left_out(recipe.checkpoints))
            if problem:
                raise BadParameters({name: problem})
