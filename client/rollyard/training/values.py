"""Reads what a training passes to `log`. This runs at every step, so the usual cases come first."""

import math
import zlib
from collections.abc import Callable, Mapping
from typing import Any

from rollyard.training.protocol import MAX_METRIC_NAME, MAX_METRICS, MAX_STEP

Values = dict[str, float | str]  # the text is "nan", "inf" or "-inf", which JSON has no numbers for

_MAX_DEPTH = 10


def whole_step(step: Any) -> int | None:
    """None if it is no whole number from 0."""
    if type(step) is not int:
        number = _number(step)
        if number is None or not number.is_integer():
            return None
        step = int(number)
    return step if 0 <= step <= MAX_STEP else None


def _number(value: Any) -> float | None:
    """`item` copies a tensor's one number, so neither its graph nor a later change to it matters."""
    try:
        if hasattr(value, "item"):
            value = value.item()
        return float(value) if hasattr(value, "__float__") else None
    except Exception:  # noqa: BLE001 (each array library has its own errors, and the caller reports the value)
        return None


class ValueReader:
    """`complain(topic, message)` is told of what cannot be logged, and `note` of what is logged but alarming."""

    def __init__(self, complain: Callable[[str, str], None], note: Callable[[str, str], None]) -> None:
        self._complain, self._note = complain, note
        self._names: dict[str, str] = {}  # as given → as stored

    def read(self, values: Any, step: Any) -> tuple[Values, int | None]:
        if step is not None and (step := whole_step(given := step)) is None:
            shown = _number(given)
            problem = f"A step is a whole number from 0, not {type(given).__name__ if shown is None else shown}."
            self._complain("step", f"{problem} Those values are logged as if no step had been given.")
        found: Values = {}
        if isinstance(values, Mapping):
            self._collect(values, "", found, 0)
        else:
            self._complain("values", f"`log` takes a dict such as {{'loss': 0.1}}, not {type(values).__name__}.")
        return found, step

    def _collect(self, values: Mapping[Any, Any], prefix: str, found: Values, depth: int) -> None:
        for key, value in values.items():
            given = f"{prefix}{key}"
            number = value if type(value) is float else _number(value)
            if number is None and isinstance(value, Mapping) and depth < _MAX_DEPTH:
                self._collect(value, f"{given}/", found, depth + 1)
            elif number is None:
                shape = f" of shape {tuple(value.shape)}" if hasattr(value, "shape") else ""
                problem = f"{given[:MAX_METRIC_NAME]!r} is not logged while it is {type(value).__name__}{shape}."
                self._complain(f"type of {given}", f"{problem} Only single numbers are.")
            elif name := self._names.get(given) or self._new_name(given):
                if math.isfinite(number):
                    found[name] = number
                else:
                    found[name] = str(number)
                    self._note(f"value of {name}", f"{name!r} is {number}. The run's page shows where.")

    def _new_name(self, given: str) -> str | None:
        if len(self._names) >= MAX_METRICS:
            self._complain("names", f"A run holds at most {MAX_METRICS:,} metrics. Further ones were left out.")
            return None
        name = "".join(each if each.isprintable() else "_" for each in given).strip() or "_"
        if len(name) > MAX_METRIC_NAME:  # the checksum keeps names apart that differ only in their middles
            name = f"{name[:44]}…{zlib.crc32(name.encode()):08x}…{name[-46:]}"
        self._names[given] = name
        return name
