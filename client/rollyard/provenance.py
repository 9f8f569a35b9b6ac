"""Which code made a run."""

from pathlib import Path
from typing import Any


def capture(directory: Path | None = None, *, diff: bool = False) -> dict[str, Any]:
    return {}
