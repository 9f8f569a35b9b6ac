"""Named entries, built in or found by entry point, and loaded only when asked for."""

import difflib
import logging
import pkgutil
from collections.abc import Iterable
from functools import cached_property
from importlib.metadata import entry_points
from typing import Generic, TypeVar

logger = logging.getLogger(__name__)
Entry = TypeVar("Entry")


class UnknownName(LookupError):
    def __init__(self, what: str, name: str, known: Iterable[str]) -> None:
        names = sorted(known)
        close = _close_matches(name, names) if len(names) > 8 else []
        if close:
            hint = f"Did you mean {' or '.join(close)}?"
        elif names:
            hint = f"Known: {', '.join(names[:8])}{', …' if len(names) > 8 else '.'}"
        else:
            hint = "There is none yet."
        super().__init__(f"No {what} is named '{name[:100]}'. {hint}")


def _close_matches(name: str, names: list[str]) -> list[str]:
    """Whole names, or else those whose last part is close, since `reach` may mean `metaworld/reach`."""
    if whole := difflib.get_close_matches(name, names, n=3):
        return whole
    ends = difflib.get_close_matches(name.rpartition("/")[2], {each.rpartition("/")[2] for each in names}, n=3)
    return [each for end in ends for each in names if each.endswith(f"/{end}")][:3]


class Registry(Generic[Entry]):
    """`built_in` holds entries, or `module:attribute` references like those of the entry points in `group`."""

    def __init__(self, what: str, group: str, entry_type: type[Entry], built_in: dict[str, Entry | str]) -> None:
        self.what, self.group, self._entry_type, self.built_in = what, group, entry_type, built_in
        self._logged: set[str] = set()

    @cached_property
    def _plug_ins(self) -> dict[str, str]:
        return {point.name: point.value for point in entry_points(group=self.group)}

    def names(self) -> list[str]:
        return list(self.built_in | self._plug_ins)

    def get(self, name: str) -> Entry:
        if (known := self.built_in.get(name) or self._plug_ins.get(name)) is None:
            raise UnknownName(self.what, name, self.names())
        entry = pkgutil.resolve_name(known) if isinstance(known, str) else known
        if not isinstance(entry, self._entry_type):
            raise TypeError(f"{known} is no {self._entry_type.__name__}")
        return entry

    def loaded(self) -> dict[str, Entry]:
        return self.load_all()[0]

    def load_all(self) -> tuple[dict[str, Entry], dict[str, str]]:
        """The entries that load, and the error of each that does not."""
        loaded, errors = {}, {}
        for name in self.names():
            try:
                loaded[name] = self.get(name)
            except (Exception, SystemExit) as error:  # one broken plug-in must hide no other
                if name not in self._logged:
                    logger.exception("The %s '%s' failed to load", self.what, name)
                    self._logged.add(name)
                errors[name] = f"{type(error).__name__}: {error}"
        return loaded, errors
