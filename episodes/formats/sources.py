"""What every format's reader gives an import: named keys, and episodes that hold them."""

import json
import lzma
import os
import re
import zlib
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Collection, Generator, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import pyarrow as pa
from PIL import Image

from episodes.formats.exported import Exported
from rollyard.lfs import pointer_problem
from rollyard.pictures import decode_picture
from rollyard.recording import Channels, Orientation, Outcome

if TYPE_CHECKING:
    from episodes.kept_frames import VideoSpan

Pictures = Generator[bytes | None, None, None]  # a JPEG or PNG file per step; None where the step has no frame
Frames = Generator[np.ndarray | None, None, None]  # uint8 RGB per step; None where the step has no frame

_NAMED_EXAMPLES = 3

# What the libraries raise on a damaged file, and what indexing raises on metadata of the wrong shape.
_DAMAGE = (
    *(OSError, ValueError, EOFError, RuntimeError, ArithmeticError, zlib.error, lzma.LZMAError, pa.ArrowException),
    *(LookupError, TypeError, AttributeError, Image.DecompressionBombError, SyntaxError),
)


class SourceError(Exception):
    """The source cannot be imported. The message names the file."""


class SourceAway(SourceError):
    """The source cannot be reached at present, which says nothing against what has been read of it."""


@contextmanager
def reading(name: object) -> Iterator[None]:
    import av  # the web process needs it only to preview an import

    try:
        yield
    except (*_DAMAGE, av.FFmpegError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else str(error) or type(error).__name__
        raise SourceError(f"Cannot read {name}: {cause.rstrip('.')}.") from error


def inside(root: Path, path: Path) -> Path:
    """Every file of a dataset is opened through this, which refuses one outside `root` and a Git LFS pointer."""
    name, real, home = os.path.relpath(path, root), Path(os.path.realpath(path)), Path(os.path.realpath(root))
    # In Hugging Face's cache, a repository's files are links from snapshots/COMMIT/ to its blobs/.
    blobs = [each.parent.with_name("blobs") for each in (home, *home.parents) if each.parent.name == "snapshots"]
    if not real.is_relative_to(home) and real.parent not in blobs:
        raise SourceError(f"{name} leads outside the dataset's folder. Only files within it are read.")
    if problem := pointer_problem(real, name):
        raise SourceError(problem)
    return path


class Warnings:
    """Collects the problems that do not stop an import. A problem of many episodes becomes one sentence."""

    def __init__(self) -> None:
        self._entries: dict[tuple[str, str], None] = {}  # (problem, the episode that has it or "")

    def add(self, message: str) -> None:
        self._entries[message, ""] = None

    def about(self, episode: str, problem: str) -> None:
        self._entries[problem, episode] = None

    def take(self) -> list[tuple[str, str]]:
        """Hands over those so far, for `merge` in another process."""
        taken, self._entries = list(self._entries), {}
        return taken

    def merge(self, taken: Iterable[tuple[str, str]]) -> None:
        for problem, episode in taken:
            self.about(episode, problem)

    def sentences(self) -> list[str]:
        episodes = defaultdict(list)
        for problem, episode in self._entries:
            episodes[problem].append(episode)
        general = [problem for problem, names in episodes.items() if not any(names)]
        return [*general, *(f"{problem}: {_some(names)}." for problem, names in episodes.items() if any(names))]


@dataclass(frozen=True)
class Key:
    kind: Literal["camera", "vector", "text"]
    size: int = 0  # of a vector
    names: tuple[str, ...] = ()  # of a vector's dimensions, where the source gives them
    common: bool = True  # most episodes have it
    shape: tuple[int, ...] = field(default=(), compare=False)  # of a vector's step, before it is flattened


class SourceEpisode(ABC):
    """Valid until the next episode is asked for. A key that the episode lacks gives None, or no text."""

    label: str  # finds it in the source
    task: str = ""
    outcome: Outcome | None = None
    lossy: bool = False  # whether the pixels that `frames` gave were lossy. Pictures and videos say that themselves

    @abstractmethod
    def vector(self, key: str) -> np.ndarray | None:
        """(steps, size), in the source's own type."""

    @abstractmethod
    def frames(self, key: str) -> Frames | None: ...

    def pictures(self, key: str) -> Pictures | None:
        """The same frames as the source stores them, if as JPEG or PNG, without padding. An import keeps these."""
        return None

    def video(self, key: str) -> "VideoSpan | None":
        """The same frames as a part of a video file, if the source stores them so. An import keeps these too."""
        return None

    @abstractmethod
    def texts(self, key: str) -> list[str]:
        """One text for the episode, or one per step."""


class Source(ABC):
    title: str  # of the format
    keys: dict[str, Key]
    count: int  # of episodes, which may be only what the metadata claims
    rate: float | None = None  # steps per second, if recorded
    usual_rate: float = 10.0
    orientation: Orientation = "as_stored"  # what makes the frames upright
    reward_key: str = ""
    sim_state_key: str = ""
    outcome_keys: Collection[str] = ()  # from which the episodes' outcomes are read
    made_keys: Collection[str] = ()  # texts that the reader offers and the source does not hold, such as a file's name
    prompt_key: str | None = None  # the reader's own guess, for a prompt that is no column of the source
    channels: Channels = "rgb"  # the likelier order in the decoded frames
    splits: tuple[str, ...] = ()
    exported: Exported | None = None  # if Rollyard wrote it
    revision = ""  # of a source on the Hub

    def __init__(self, warnings: Warnings) -> None:
        self.warnings = warnings
        self.unreadable: dict[str, str] = {}  # key → why it can be no camera, vector or text, such as "it is depth"
        self.doubts: dict[str, str] = {}  # parameter → a sentence on why its guess may be wrong, and the other reading

    def download_bytes(self, cameras: Collection[str]) -> int:
        """What an import of these cameras fetches."""
        return 0

    def survey(self) -> int:
        """Counts the episodes exactly, and warns of those that are missing. A preview need not wait for it."""
        return self.count

    @abstractmethod
    def episodes(self, start: int = 0, stop: int | None = None) -> Generator[SourceEpisode, None, None]:
        """Always in the same order. Many processes each read a range, so reaching `start` must be cheap."""

    @abstractmethod
    def files(self) -> Iterable[Path]:
        """The local files that it reads. An import that is resumed checks that none has changed."""


def decoded(pictures: Iterable[bytes | None]) -> Frames:
    return (decode_picture(data) if data else None for data in pictures)


def natural_order(name: object) -> list[tuple[int, str]]:
    """Puts demo_2 before demo_10."""
    return [(int(digits or -1), text) for digits, text in re.findall(r"([0-9]{1,18})|([^0-9]+)", str(name))]


def read_json(path: Path) -> Any:
    return json.loads(path.read_bytes())  # as bytes, so that a byte-order mark is understood


def as_text(value: object) -> str:
    if value is None:
        return ""
    text = value.decode(errors="replace") if isinstance(value, bytes) else str(value)
    return text.encode(errors="replace").decode()  # JSON and HDF5 can hold lone surrogates, and a database cannot


def as_rate(value: object) -> float | None:
    return float(value) if isinstance(value, int | float) and 0.1 <= value <= 1000 else None


def _some(names: list[str]) -> str:
    more = len(names) - _NAMED_EXAMPLES
    return ", ".join(names[:_NAMED_EXAMPLES]) + (f" and {more} more" if more > 0 else "")
