"""Reads the JSON and text files that describe the data files beside them."""

import os
import re
from dataclasses import dataclass
from functools import cache, lru_cache
from itertools import chain, islice
from pathlib import Path
from typing import Any

from episodes.formats import notes
from episodes.formats.hdf5.naming import EPISODE_NAME
from episodes.formats.names import FILE_FORMATS
from episodes.formats.notes import Notes
from episodes.formats.sources import Warnings, as_text, inside, read_json, reading

_PREFIX = "side_file/"
_STEMS = (
    "instruction",
    "instructions",
    "language_instruction",
    "prompt",
    "lang",
    "language",
    "task",
    "meta",
    "metadata",
)
_OF_FOLDER = re.compile(rf"({'|'.join(_STEMS)}|task_description|expanded_instruction.*)\.(txt|json)|info\.json", re.I)
_OF_ONLY_FILE = re.compile(r"metadata_.*\.json")  # in a folder with one episode
_ENDINGS = (".json", ".txt", ".JSON", ".TXT")
_IDS = ("episode_id", "episode_index", "episode", "id", "name", "file", "filename")
_MAX_BYTES = 2**26
_NO_INSTRUCTION = re.compile(r"\d{4}-\d\d|\d\d:\d\d|=|\.(h5|hdf5)\b", re.I)  # a log, settings or a checksum
_VIDEO_FOLDER = re.compile(r"video|recording|camera|mp4", re.I)
_VIDEO_ENDINGS = (".mp4", ".mkv", ".avi", ".mov", ".webm", ".svo", ".svo2")
_MOST_SEARCHED_FOLDERS = 20


@dataclass(frozen=True)
class _Content:
    common: Notes
    entries: dict[str, Any]  # by an episode's name or number


class SideFiles:
    def __init__(self, root: Path, warnings: Warnings) -> None:
        self._root, self._warnings = root, warnings
        # Thousands of episodes may share a folder or a side file.
        self._names, self._shared, self._content = cache(_list), cache(self._of_folder), lru_cache(16)(self._read)

    def of(self, file: Path) -> list[Path]:
        """The nearest first: those of the same stem, and those that speak for a whole folder."""
        folders = [folder for folder in file.parents if folder.is_relative_to(self._root)]
        numbered = EPISODE_NAME.fullmatch(file.stem)
        stems = [file.stem, *(f"{file.stem}_{stem}" for stem in _STEMS)]
        stems += [f"{stem}_{numbered['number']}" for stem in _STEMS] if numbered else []
        places = [file.parent, *(folder / "instructions" for folder in folders[:2])]
        names = [f"{stem}{ending}" for stem in stems for ending in _ENDINGS]
        own = [place / name for place in places for name in filter(self._names(place).__contains__, names)]
        return list(dict.fromkeys([*own, *(path for folder in folders for path in self._shared(folder))]))

    def notes(self, file: Path, episode: str) -> tuple[Notes, Notes]:
        """What they say of this episode alone, and of all. `episode` is its group, or empty for a whole file."""
        name = episode.rpartition("/")[2] or file.stem
        numbered = EPISODE_NAME.fullmatch(name)
        names = [episode or file.name, name, *([str(int(numbered["number"]))] if numbered else [])]
        own: Notes = {}
        common: Notes = {}
        for path in reversed(self.of(file)):
            content = self._content(path)
            # Another file's demo_0 is not this one's.
            known = names if path.stem == file.stem or not episode else [file.name, file.stem]
            entry: Any = next((content.entries[each] for each in known if each in content.entries), {})
            with reading(path.name):
                own |= notes.flatten(entry if isinstance(entry, dict) else {"instruction": entry}, _PREFIX)
            common |= content.common
        return own, common

    def _of_folder(self, folder: Path) -> list[Path]:
        names = self._names(folder)
        stems = [stem for stem, ending in map(os.path.splitext, names) if ending.lower() in FILE_FORMATS]
        shared = (
            name for name in names if _OF_FOLDER.fullmatch(name) or (len(stems) == 1 and _OF_ONLY_FILE.match(name))
        )
        return [folder / name for name in sorted(shared) if os.path.splitext(name)[0] not in stems]

    def _read(self, path: Path) -> _Content:
        name = os.path.relpath(path, self._root)
        with reading(name):
            if not inside(self._root, path).is_file() or path.stat().st_size > _MAX_BYTES:
                raise ValueError(f"a side file must be a plain file of at most {_MAX_BYTES >> 20} MB")
            try:
                content = read_json(path) if path.suffix.lower() == ".json" else self._lines(path, name)
            except ValueError:  # any file may happen to have such a name
                self._warnings.about(name, "Not read as a side file, since it is not valid JSON or UTF-8 text")
                content = {}
            if isinstance(content, list) and len(content) > 1 and isinstance(content[0], str):
                self._warnings.about(name, "Of several lines in a side file, the first is taken as the instruction")
            return _split(content)

    def _lines(self, path: Path, name: str) -> list[str]:
        if "meta" in path.stem.lower():  # a metadata.txt holds anything but an instruction
            return []
        lines = list(filter(None, map(str.strip, path.read_text("utf-8-sig").splitlines())))
        called_so = any(stem in name.lower() for stem in ("instruction", "prompt", "lang"))
        if lines and not called_so and _NO_INSTRUCTION.search(lines[0]):
            self._warnings.about(name, "Not read as a side file, since its text looks like no instruction")
            return []
        return lines


def video_beside(root: Path, file: Path) -> str | None:
    """One that lies in the file's folder, or in a folder of videos beside the file or beside its folder."""
    folders = [folder for folder in file.parents[:2] if folder.is_relative_to(root)]
    named = (folder / name for folder in folders for name in sorted(_list(folder)) if _VIDEO_FOLDER.search(name))
    walks = chain(islice(os.walk(file.parent), 1), *(os.walk(each) for each in named if not each.is_symlink()))
    paths = (Path(at, name) for at, _, names in islice(walks, _MOST_SEARCHED_FOLDERS) for name in sorted(names))
    return next((as_text(path.relative_to(root)) for path in paths if path.suffix.lower() in _VIDEO_ENDINGS), None)


def _list(folder: Path) -> frozenset[str]:
    with reading(folder.name):
        return frozenset(os.listdir(folder) if folder.is_dir() else ())


def _split(content: Any) -> _Content:
    if not isinstance(content, dict):
        listed = isinstance(content, list) and any(isinstance(entry, dict) for entry in content)
        content = {"episodes" if listed else "instruction": content}
    common = {name: value for name, value in content.items() if name != "episodes" and not EPISODE_NAME.fullmatch(name)}
    entries, episodes = dict(content), content.get("episodes")
    if isinstance(episodes, dict):
        entries |= episodes
    for entry in episodes if isinstance(episodes, list) else ():
        if isinstance(entry, dict):
            entries |= {
                str(entry[name]).removesuffix(".0"): entry for name in [name for name in _IDS if name in entry][:1]
            }
    return _Content(notes.flatten(common, _PREFIX), entries)
