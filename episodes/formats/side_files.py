"""Reads the JSON and text files that describe the data files beside them."""

import os
import re
from dataclasses import dataclass
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

from episodes.formats import notes
from episodes.formats.naming import EPISODE_NAME
from episodes.formats.notes import Notes
from episodes.formats.sources import Warnings, inside, read_json, reading

_PREFIX = "side_file/"
_PROMPT_STEM = r"(\w+_)?(instructions?|prompts?|lang(uage)?|task(_description)?)"
_OF_FOLDER = re.compile(rf"{_PROMPT_STEM}\.(txt|json)|(\w+_instruction_.*|meta(data(_.*)?)?|info)\.json", re.I)
_IDS = ("episode_id", "episode_index", "episode", "id", "name", "file", "filename")
_MAX_BYTES = 2**26


@dataclass(frozen=True)
class _Content:
    common: Notes
    entries: dict[str, Any]  # by an episode's name or number


class SideFiles:
    def __init__(self, root: Path, warnings: Warnings) -> None:
        self._root, self._warnings = root, warnings
        # Thousands of episodes may share a folder or a side file.
        self._of_folder, self._content = cache(self._list), lru_cache(16)(self._read)

    def of(self, file: Path) -> list[Path]:
        """The nearest first: those of the same stem, and those that speak for a whole folder."""
        folders = [folder for folder in file.parents if folder.is_relative_to(self._root)]
        places = [file.parent, *(folder / "instructions" for folder in folders[:2])]
        own = (place / f"{file.stem}{ending}" for place in places for ending in (".json", ".txt"))
        shared = (path for folder in folders for path in self._of_folder(folder))
        return list(dict.fromkeys([*filter(os.path.lexists, own), *shared]))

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
            entry = next((content.entries[each] for each in known if each in content.entries), {})
            with reading(path.name):
                own |= notes.flatten(entry if isinstance(entry, dict) else {"instruction": entry}, _PREFIX)
            common |= content.common
        return own, common

    def _list(self, folder: Path) -> list[Path]:
        with reading(folder.name):
            names = set(os.listdir(folder))
        owned = {name.rpartition(".")[0] for name in names if name.lower().endswith((".hdf5", ".h5"))}
        shared = (name for name in names if _OF_FOLDER.fullmatch(name) and name.rpartition(".")[0] not in owned)
        return [folder / name for name in sorted(shared)]

    def _read(self, path: Path) -> _Content:
        name = os.path.relpath(path, self._root)
        with reading(name):
            if not inside(self._root, path).is_file() or path.stat().st_size > _MAX_BYTES:
                raise ValueError(f"a side file must be a plain file of at most {_MAX_BYTES >> 20} MB")
            if path.suffix.lower() == ".json":
                return _split(read_json(path))
            lines = [line.strip() for line in path.read_text("utf-8-sig").splitlines() if line.strip()]
        if len(lines) > 1:
            self._warnings.about(name, "Only the first line of a text file is read as the instruction")
        return _Content({f"{_PREFIX}instruction": lines[0]} if lines else {}, {})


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
            entries |= {str(entry[name]): entry for name in [name for name in _IDS if name in entry][:1]}
    return _Content(notes.flatten(common, _PREFIX), entries)
