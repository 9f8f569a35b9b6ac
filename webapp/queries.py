"""Reading numbers and sets of episodes out of URLs and forms."""

from collections.abc import Iterable

from django.core.exceptions import BadRequest
from django.http import QueryDict

from jobs.errors import BadParameters
from jobs.results.episode_sets import NamedSet


def whole_number(text: str, what: str) -> int:
    if not (text.isascii() and text.isdecimal() and len(text) < 16):
        raise BadRequest(f"{what} must be a whole number, not '{text[:40]}'.")
    return int(text)


def ids(texts: Iterable[str], what: str) -> list[int]:
    """From repeated or comma-separated values, in order and without repeats."""
    parts = (part for text in texts for part in text.split(",") if part)
    return list(dict.fromkeys(whole_number(part, what) for part in parts))


def named_set(name: str) -> NamedSet:
    try:
        return NamedSet.parse(name)
    except BadParameters as error:
        raise BadRequest(error.errors["set"]) from error


def asked_set(query: QueryDict) -> NamedSet | None:
    return named_set(name) if (name := query.get("set")) else None
