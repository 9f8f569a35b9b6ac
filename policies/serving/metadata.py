"""What a policy server says of itself when a client connects, in a form that can be stored and compared."""

import hashlib
import json
from collections.abc import Callable, Collection
from typing import Any

import numpy as np

Metadata = dict[str, Any]

_VARIES = "[varies]"
_LONGEST_VALUE, _LONGEST_SHOWN, _DEEPEST = 10_000, 100, 20
_LARGEST_FLOAT = 2**53  # PostgreSQL would return a larger one as an integer that does not equal it


def storable(sent: dict[Any, Any], redact: Callable[[str], str]) -> Metadata:
    """The metadata as JSON that every database takes. A large value becomes its hash, which still shows a change."""
    plain = _plain(sent, redact, _DEEPEST)
    texts = {name: json.dumps(value, sort_keys=True) for name, value in plain.items()}
    return {name: plain[name] if len(text) <= _LONGEST_VALUE else _hash(text.encode()) for name, text in texts.items()}


def masked(metadata: Metadata, varying: Collection[str], within: str = "") -> Metadata:
    """Replaces these keys' values with a mark that `changes` ignores. `a.b` means `b` in the map `a`."""
    result = dict(metadata)
    for name, value in metadata.items():
        if f"{within}{name}" in varying:
            result[name] = _VARIES
        elif isinstance(value, dict):
            result[name] = masked(value, varying, f"{within}{name}.")
    return result


def changes(first: Metadata, now: Metadata, within: str = "") -> list[str]:
    """Phrases such as `model was "a" and is now "b"`."""
    found = []
    for name in {**first, **now}:
        before, after = first.get(name), now.get(name)
        if isinstance(before, dict) and isinstance(after, dict):
            found += changes(before, after, f"{within}{name}.")
        elif before != after and _VARIES not in (before, after):
            found.append(f"{within}{name} was {_shown(before)} and is now {_shown(after)}")
    return found


def _plain(value: Any, redact: Callable[[str], str], depth: int) -> Any:
    if isinstance(value, np.ndarray) and value.size > _LONGEST_VALUE:
        return _hash(value.tobytes())
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, dict | list | tuple) and not depth:
        return "nested too deeply"
    if isinstance(value, dict):
        return {_text(name, redact): _plain(each, redact, depth - 1) for name, each in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(each, redact, depth - 1) for each in value]
    if value is None or isinstance(value, int) or (isinstance(value, float) and abs(value) < _LARGEST_FLOAT):
        return value
    return _text(value, redact)


def _text(value: Any, redact: Callable[[str], str]) -> str:
    text = value.decode(errors="backslashreplace") if isinstance(value, bytes) else str(value)
    return redact(text).replace("\0", "")


def _hash(data: bytes) -> str:
    return f"sha256:{hashlib.sha256(data).hexdigest()[:16]}"


def _shown(value: Any) -> str:
    text = "absent" if value is None else json.dumps(value, ensure_ascii=False)
    return text if len(text) <= _LONGEST_SHOWN else f"{text[:_LONGEST_SHOWN]}…"
