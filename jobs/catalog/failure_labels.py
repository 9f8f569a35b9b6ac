"""What people call a failure. Unlike a tag, an episode has at most one such label, so their counts add up."""

from collections.abc import Mapping
from typing import Annotated

from django.db import transaction
from pydantic import AfterValidator, Field

from jobs.errors import BadParameters, Refused
from jobs.models import Episode, LabelKey
from jobs.models.episodes import MAX_LABEL_LENGTH, NO_VALUE
from jobs.params import Line, Params, validate

KEYS = range(1, 10)
_DEFAULTS = {1: "bad grasp", 2: "collision", 3: "wrong target", 4: "stuck", 5: "almost made it"}


def _usable(name: str) -> str:
    if name == NO_VALUE:
        raise ValueError(f"{NO_VALUE} stands for the episodes without a label")
    return name


LabelName = Annotated[Line, Field(max_length=MAX_LABEL_LENGTH), AfterValidator(_usable)]


class _Typed(Params):
    label: LabelName


def key_names() -> dict[int, str]:
    """The label that each number key gives, or "". The whole team shares them, so that its labels can be counted."""
    return dict.fromkeys(KEYS, "") | _DEFAULTS | dict(LabelKey.objects.values_list("key", "name"))


@transaction.atomic
def name_keys(seen: Mapping[int, str], typed: Mapping[int, str]) -> None:
    """Changes only the keys that were edited, so that a colleague's edits stay. No episode's label changes."""
    edited = {key: _checked(name) for key, name in typed.items() if name != seen[key]}
    current = key_names()
    for key, name in edited.items():
        if current[key] not in (seen[key], name):
            raise Refused(f"A colleague has just changed key {key} to '{current[key]}'. Save again to replace that.")
        if name and list((current | edited).values()).count(name) > 1:
            raise Refused(f"Two keys cannot both be named '{name}'.")
        LabelKey.objects.update_or_create(key=key, defaults={"name": name})


@transaction.atomic
def label_failure(pk: int, label: str, *, seen: str, by: str) -> None:
    """Replaces the label `seen`, and never one that this person has not seen. An empty `label` clears it."""
    label, episode = _checked(label), Episode.objects.select_for_update().get(pk=pk)
    if episode.outcome != "failure":
        raise Refused("Only a failure can be labelled.")
    if episode.label == label:
        return
    if episode.label not in (seen, ""):
        raise Refused(f"{episode.labelled_by} has meanwhile labelled it '{episode.label}'. Press again to change that.")
    Episode.objects.filter(pk=pk).update(label=label, labelled_by=by if label else "")


def _checked(name: str) -> str:
    if len(name := " ".join(name.split())) > MAX_LABEL_LENGTH:
        raise BadParameters({"label": f"A label has at most {MAX_LABEL_LENGTH} characters, not {len(name)}."})
    return name and validate(_Typed, {"label": name}).label
