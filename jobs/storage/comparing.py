"""Gives a stored value one form, whichever database it was read from."""

from decimal import Decimal
from typing import Any


def comparable(value: Any) -> Any:
    """PostgreSQL's JSON keeps a number's value but not its spelling: 1e16 returns as a whole number, -0.0 as 0.0."""
    if isinstance(value, dict):
        return {name: comparable(each) for name, each in value.items()}
    if isinstance(value, list | tuple):
        return [comparable(each) for each in value]
    if isinstance(value, float) and value.is_integer():
        return int(Decimal(repr(value)))
    return value.hex() if isinstance(value, bytes | memoryview) else value
