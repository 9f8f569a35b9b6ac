"""Reading numbers out of URLs and forms."""

from collections.abc import Iterable

from django.core.exceptions import BadRequest


def whole_number(text: str, what: str) -> int:
    if not (text.isascii() and text.isdecimal() and len(text) < 16):
        raise BadRequest(f"{what} must be a whole number, not '{text[:40]}'.")
    return int(text)


def ids(texts: Iterable[str], what: str) -> list[int]:
    """From repeated or comma-separated values, in order and without repeats."""
    parts = (part for text in texts for part in text.split(",") if part)
    return list(dict.fromkeys(whole_number(part, what) for part in parts))
