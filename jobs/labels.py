"""Tags and notes."""

from typing import Annotated, Any

from django.db import transaction
from django.db.models import QuerySet
from pydantic import Field

from jobs.errors import BadParameters
from jobs.models import Labelled, Tag
from jobs.params import Line, Params, validate

MAX_NOTES_LENGTH = 20_000


class _Labels(Params):
    tags: list[Annotated[Line, Field(max_length=40)]] = Field(max_length=30)
    notes: str = Field("", max_length=MAX_NOTES_LENGTH, pattern=r"^[^\x00]*$")


@transaction.atomic
def add_tags(records: QuerySet[Any], text: str) -> None:
    for tag in _tags(_required(text)):
        getattr(tag, f"{records.model._meta.model_name}_set").add(*records.values_list("pk", flat=True))


def remove_tags(records: QuerySet[Any], text: str) -> None:
    links = records.model.tags.through.objects
    links.filter(tag__name__in=_required(text), **{f"{records.model._meta.model_name}__in": records}).delete()


@transaction.atomic
def set_labels(record: Labelled, tags: str, notes: str) -> None:
    labels = _parsed(tags, notes)
    record.tags.set(_tags(labels.tags))
    record.notes = labels.notes
    record.save(update_fields=["notes"])


def _parsed(tags: str, notes: str = "") -> _Labels:
    return validate(_Labels, {"tags": [name for name in tags.split(",") if name.strip()], "notes": notes})


def _required(text: str) -> list[str]:
    if names := _parsed(text).tags:
        return names
    raise BadParameters({"tags": "Type a tag, or several with commas between them."})


def _tags(names: list[str]) -> list[Tag]:
    return [Tag.objects.get_or_create(name=name)[0] for name in names]
