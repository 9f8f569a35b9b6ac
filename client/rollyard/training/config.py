"""Turns a training's settings, in whatever holds them, into plain JSON without secrets."""

import argparse
import dataclasses
import enum
import math
import numbers
import os
import re
from collections.abc import Iterator, Mapping, Sequence, Set
from types import SimpleNamespace
from typing import Any

from rollyard.errors import RollyardError
from rollyard.scrubbing import HIDDEN, is_secret_name, scrub
from rollyard.training.protocol import storable

MAX_VALUES = 5000
_MAX_CHARACTERS = 200_000
_MAX_DEPTH, _MAX_ITEMS, _MAX_TEXT, _MAX_KEY = 16, 200, 2000, 200
_SECRET_SECTION = re.compile(r"secret|credential|passw|api_?keys?$|^auth$", re.IGNORECASE)


def plain_config(config: Any) -> dict[str, Any]:
    """Takes a mapping, an argparse namespace, a dataclass, a named tuple, a pydantic model or a plain object."""
    if config is None:
        return {}
    if (settings := _as_mapping(config)) is None:
        if not hasattr(config, "__dict__"):
            raise RollyardError(f"`config` should be a dict, a namespace or a dataclass, not {type(config).__name__}.")
        settings = {name: getattr(config, name) for name in dir(config) if not name.startswith("_")}
        settings = {name: value for name, value in settings.items() if not callable(value)}
    return _Converter().mapping(settings, 0)


def flattened(config: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yields each setting under a name such as optimizer.lr."""
    for name, value in config.items():
        if isinstance(value, dict) and value:
            yield from flattened(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value


def _as_mapping(value: Any) -> Mapping[Any, Any] | None:
    if isinstance(value, Mapping):
        return value
    if isinstance(value, type):
        return None
    if dataclasses.is_dataclass(value):  # `asdict` would copy every model that it holds
        return {each.name: getattr(value, each.name, None) for each in dataclasses.fields(value)}
    if isinstance(value, argparse.Namespace | SimpleNamespace):
        return vars(value)
    for method in ("_asdict", "model_dump", "to_dict"):  # the last is that of ml_collections and transformers
        if hasattr(type(value), method) and isinstance(settings := getattr(value, method)(), Mapping):
            return settings
    return None


def _is_secret(name: str, value: Any) -> bool:
    """A number is a setting, as `mask_token` is, unless it is called a password. A section's own keys decide for it."""
    if value is None or isinstance(value, bool):
        return False
    if isinstance(value, numbers.Number):
        return "passw" in name.lower()
    if _as_mapping(value) is not None:
        return bool(_SECRET_SECTION.search(name))
    return is_secret_name(name)


class _Converter:
    def __init__(self) -> None:
        self._values = self._characters = 0

    def mapping(self, settings: Mapping[Any, Any], depth: int) -> dict[str, Any]:
        converted = {}
        for key in settings:
            name = self._text(str(key), _MAX_KEY)
            try:
                value = settings[key]
            except Exception as error:  # noqa: BLE001 (OmegaConf raises its own, for a value that it cannot resolve)
                value = f"<{type(error).__name__}>"
            converted[name] = HIDDEN if _is_secret(name, value) else self._value(value, depth + 1)
        return converted

    def _value(self, value: Any, depth: int) -> Any:
        self._values += 1
        if self._values > MAX_VALUES or self._characters > _MAX_CHARACTERS:
            raise RollyardError(f"`config` is limited to {MAX_VALUES:,} values and {_MAX_CHARACTERS:,} characters.")
        if isinstance(value, enum.Enum):
            return value.name
        if value is None or isinstance(value, bool):
            return value
        if isinstance(value, int):
            return int(value)
        if isinstance(value, float):
            return float(value) if math.isfinite(value) else str(value)
        if isinstance(value, str | os.PathLike):
            return self._text(scrub(os.fsdecode(value)), _MAX_TEXT)
        if depth > _MAX_DEPTH:
            return "…"
        if (settings := _as_mapping(value)) is not None:
            return self.mapping(settings, depth)
        if callable(value):
            return getattr(value, "__qualname__", type(value).__qualname__)
        if hasattr(value, "tolist") and hasattr(value, "shape"):
            small = math.prod(value.shape) <= _MAX_ITEMS
            return self._value(value.tolist(), depth + 1) if small else f"<array of shape {tuple(value.shape)}>"
        if isinstance(value, Sequence | Set) and not isinstance(value, bytes):
            if len(value) > _MAX_ITEMS:
                return f"<{len(value):,} items>"
            items = sorted(value, key=str) if isinstance(value, Set) else value
            return [self._value(item, depth + 1) for item in items]
        # An object's own text may list its secrets, or its address in memory, which differs in every run.
        text = scrub(str(value))
        return self._text(text, _MAX_TEXT) if re.fullmatch(r"[\w.:+/ -]*", text) else f"<{type(value).__qualname__}>"

    def _text(self, text: str, length: int) -> str:
        text = storable(text, length)
        self._characters += len(text)
        return text
