"""Tags and notes."""

import re
from dataclasses import dataclass
from difflib import SequenceMatcher
from typing import Annotated, Any

from django.db import transaction
from django.db.models import QuerySet
from pydantic import AfterValidator, BeforeValidator, Field, WithJsonSchema

from jobs.errors import BadParameters
from jobs.models import Labelled, Tag
from jobs.params import Line, Params, field, validate

MAX_NOTES_LENGTH = 20_000
_MAX_TAG_LENGTH = 40


def _short(tag: str) -> str:
    if len(tag) > _MAX_TAG_LENGTH:
        raise ValueError(f"A tag has at most {_MAX_TAG_LENGTH} characters, and '{tag[:20]}…' has {len(tag)}")
    return tag


def _split(given: Any) -> Any:
    """A form and a command line give tags as a,b. No tag can hold a comma, since pages edit them as such text."""
    texts = [given] if isinstance(given, str) else given
    if not isinstance(texts, list | tuple) or not all(isinstance(text, str) for text in texts):
        return given
    return list(dict.fromkeys(LabelText(",".join(texts), "").tag_names))


_TagNames = Annotated[
    list[Annotated[Line, AfterValidator(_short)]],
    Field(max_length=30),
    BeforeValidator(_split),
    WithJsonSchema({"anyOf": [{"type": "string"}, {"type": "array", "items": {"type": "string"}}]}),
]


class Labels(Params):
    """Every launch takes these. They are not among a run's parameters, and can be edited later."""

    tags: _TagNames = field(title="Tags", description="With commas between them.", advanced=True, default_factory=list)
    notes: str = field("", title="Notes", advanced=True, max_length=MAX_NOTES_LENGTH, pattern=r"^[^\x00]*$")


@dataclass(frozen=True)
class LabelText:
    """A record's tags and notes, as a form holds them."""

    tags: str
    notes: str

    @property
    def tag_names(self) -> list[str]:
        return [name.strip() for name in self.tags.split(",") if name.strip()]


def label_new(record: Labelled, labels: Labels) -> None:
    if labels.notes:
        record.notes = _plain(labels.notes)
        record.save(update_fields=["notes"])
    record.tags.add(*_tags(labels.tags))


@transaction.atomic
def add_tags(records: QuerySet[Any], text: str) -> None:
    tags = _tags(_required(text))
    locked = list(records.select_for_update().values_list("pk", flat=True))  # so that none is deleted meanwhile
    for tag in tags:
        getattr(tag, f"{records.model._meta.model_name}_set").add(*locked)


def remove_tags(records: QuerySet[Any], text: str) -> None:
    links = records.model.tags.through.objects
    links.filter(tag__name__in=_required(text), **{f"{records.model._meta.model_name}__in": records}).delete()


@transaction.atomic
def edit_labels(record: Labelled, seen: LabelText, typed: LabelText) -> bool:
    """Applies the change from `seen` to `typed`, so that what others have saved since then stays.

    Returns whether the notes now hold two people's versions. Raises DoesNotExist if the record is gone.
    """
    record = type(record)._default_manager.select_for_update().get(pk=record.pk)
    added = [name for name in typed.tag_names if name not in seen.tag_names]
    edit = validate(Labels, {"tags": added, "notes": _plain(typed.notes)})
    notes, both = _merged(_plain(seen.notes), edit.notes, _plain(record.notes))
    if len(notes) > MAX_NOTES_LENGTH:
        too_long = f"Together with what a colleague saved meanwhile, they exceed {MAX_NOTES_LENGTH:,} characters."
        raise BadParameters({"notes": too_long})
    record.tags.remove(*Tag.objects.filter(name__in=set(seen.tag_names) - set(typed.tag_names)))
    record.tags.add(*_tags(edit.tags))
    record.notes = notes
    record.save(update_fields=["notes"])
    return both


def is_edited(seen: LabelText, typed: LabelText) -> bool:
    return set(seen.tag_names) != set(typed.tag_names) or _plain(seen.notes) != _plain(typed.notes)


def _merged(seen: str, typed: str, stored: str) -> tuple[str, bool]:
    """If both changed the notes, the stored ones stay whole, and the lines that were typed go below them."""
    typed_on = stored not in seen and re.match(rf"{re.escape(stored)}(?!\w)", typed)  # as after going back
    if stored in (seen, typed) or typed_on:
        return typed, False
    if typed == seen:
        return stored, False
    lines, stored_lines = typed.splitlines(), set(stored.splitlines())
    changes = SequenceMatcher(None, seen.splitlines(), lines, autojunk=False).get_opcodes()
    written = [line for kind, _, _, start, end in changes if kind != "equal" for line in lines[start:end]]
    new = "\n".join(line for line in written if not line or line not in stored_lines).strip("\n")
    return f"{stored}\n\n{new}".strip(), True


def _plain(notes: str) -> str:
    return notes.replace("\r\n", "\n").strip()


def _required(text: str) -> list[str]:
    if names := validate(Labels, {"tags": text}).tags:
        return names
    raise BadParameters({"tags": "Type a tag, or several with commas between them."})


def _tags(names: list[str]) -> list[Tag]:
    return [Tag.objects.get_or_create(name=name)[0] for name in names]
