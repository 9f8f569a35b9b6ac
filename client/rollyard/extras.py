"""The packages that only some of the client needs."""

from importlib import import_module
from typing import Any


def import_extra(module: str, extra: str | None = None) -> Any:
    """If the module is missing, the error says how to install it. `extra` is the client's extra that brings it."""
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        if error.name != module:
            raise
        advice = f"pip install {module}" + (f" (it is the extra rollyard-client[{extra}])" if extra else "")
        raise ModuleNotFoundError(f"This needs the package {module}. Run: {advice}", name=module) from None
