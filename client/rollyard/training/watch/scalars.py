"""Follows the scalars in TensorBoard's event files, with that package's own reader."""

import re
from array import array
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

# Folders that say nothing of the values in them. A restarted script often makes a new one, for the same curves.
_MEANINGLESS = re.compile(
    r"tb|tb_logs|tensorboard(_logs?)?|logs?|runs?|summar(y|ies)|events|lightning_logs|version_\d+|[A-Z0-9]+_\d+"
    r"|.*(\d\d-\d\d-\d\d|\d{8}[-_T]\d{4}).*"
)


@dataclass(frozen=True)
class Scalar:
    name: str
    step: int
    value: float
    written_at: float  # in seconds since 1970


class EventFile:
    """Raises ImportError if `tensorboard` is not installed."""

    def __init__(self, path: Path) -> None:
        from tensorboard.backend.event_processing.event_file_loader import EventFileLoader

        self._loader = EventFileLoader(str(path))
        self._plugins: dict[str, str] = {}  # by tag, which only its first value names

    def new_scalars(self) -> Iterator[Scalar]:
        from tensorboard.util.tensor_util import make_ndarray

        for event in self._loader.Load():
            for value in event.summary.value:
                if self._plugins.setdefault(value.tag, value.metadata.plugin_data.plugin_name) == "scalars":
                    yield Scalar(value.tag, event.step, float(make_ndarray(value.tensor).item()), event.wall_time)


class Scalars:
    def __init__(self, root: Path, warn: Callable[[str], None]) -> None:
        self._root, self._warn = root, warn
        self._files: dict[Path, EventFile] = {}
        self._sources: dict[str, Path] = {}  # the latest file of each metric
        self._times, self._steps = array("d"), array("q")  # of each new highest step

    def new_rows(self, files: Iterable[Path]) -> Iterator[dict[str, Any]]:
        """A metric's first value in a later file restarts it there, as a script that has resumed needs."""
        for path in sorted(files, key=lambda path: (path.name, path)):  # a name begins with its time
            folders = path.parent.relative_to(self._root).parts
            prefix = "".join(f"{name}/" for name in folders if not _MEANINGLESS.fullmatch(name))
            for scalar in self._new_scalars(path):
                name = prefix + scalar.name
                source = self._sources.get(name, path)
                restart = source != path and path.name >= source.name
                self._sources[name] = path if restart else source
                if restart or not self._steps or scalar.step > self._steps[-1]:
                    self._times.append(max([scalar.written_at, *self._times[-1:]]))
                    self._steps.append(scalar.step)
                yield {"step": scalar.step, "values": {name: scalar.value}, "restart": restart}

    def _new_scalars(self, path: Path) -> Iterator[Scalar]:
        try:
            if path not in self._files:
                self._files[path] = EventFile(path)
            yield from self._files[path].new_scalars()
        except ImportError:
            raise
        except Exception as error:  # noqa: BLE001 (the reader's errors differ with and without TensorFlow)
            self._warn(f"Cannot read all of {path.relative_to(self._root)}: {error!r}")

    def step_at(self, moment: float) -> int | None:
        """How far the training had come by then."""
        place = bisect_right(self._times, moment + 0.01)  # a file system's clock is coarser than Python's
        return self._steps[place - 1] if place else None
