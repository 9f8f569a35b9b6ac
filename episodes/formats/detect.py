"""Finds the dataset in a file or folder, however many folders wrap it, and tells its format."""

import os
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from episodes.formats.hdf5.read import Hdf5Source
from episodes.formats.lerobot import layout as lerobot_layout
from episodes.formats.lerobot.files import HUB, Folder, HubRepository
from episodes.formats.lerobot.read import LeRobotSource
from episodes.formats.names import FILE_FORMATS, Format
from episodes.formats.read_rollyard import in_manifest_order
from episodes.formats.rlds.read import RldsSource
from episodes.formats.sources import Source, SourceError, Warnings, inside, natural_order, reading
from rollyard import recording
from rollyard.lfs import pointer_within

_HDF5_SIGNATURE = b"\x89HDF\r\n\x1a\n"
_MARKS: dict[Format, str] = {  # the entry by which a folder is recognised
    "lerobot": lerobot_layout.INFO_FILE,
    "rlds": "features.json",
    "rollyard": recording.INFO_FILE,
    "zarr": "meta/episode_ends",
}
_MAX_SEARCHED_FOLDERS = 2000  # in a row without a find, since some recorders make a folder for each episode
_EXPECTED = (
    "Rollyard reads .hdf5 files, RLDS (a folder with features.json), LeRobot (a folder with meta/info.json), "
    "Zarr (a folder with meta/episode_ends), its own downloads, and zips of these."
)


def open_source(
    path: str, downloads: Path, warnings: Warnings, wanted: Format | None = None, splits: Sequence[str] | None = None
) -> Source | list[Path]:
    """A Rollyard download needs no reader, and comes as its recordings' folders. Unpack a zip first."""
    if path.startswith(HUB):
        return LeRobotSource(HubRepository(path, downloads), warnings)
    name = Path(path).name
    with reading(name):
        root, given = _root_and_path(Path(path))
        found = _find(root, given)
        if not found and (problem := pointer_within(Path(path))):  # such as a zip that was never fetched
            raise SourceError(problem)
    if not found or (wanted and wanted not in found):
        other = f", but {' and '.join(found)}." if found else f". {_EXPECTED}"
        raise SourceError(f"{name} holds no {f'{wanted} ' if wanted else ''}dataset{other}")
    if not wanted and len(found) > 1:
        raise SourceError(f"{name} holds several formats: {', '.join(found)}. Choose the format.")
    kind = wanted or next(iter(found))
    places = sorted(found[kind], key=natural_order)
    if kind == "rollyard":
        return in_manifest_order(places)
    if kind == "hdf5":
        return Hdf5Source(root, places, warnings)
    if len(places) > 1:
        some = ", ".join(str(place.relative_to(root)) for place in places[:5])
        raise SourceError(f"{name} holds {len(places)} datasets ({some}). Import them one by one.")
    with reading(name):
        if kind == "zarr":
            from episodes.formats.zarr.read import ZarrSource  # the library is slow to load, and starts a thread

            return ZarrSource(root, places[0], warnings)
        return RldsSource(places[0], warnings, splits) if kind == "rlds" else LeRobotSource(Folder(places[0]), warnings)


def _root_and_path(path: Path) -> tuple[Path, Path]:
    """The user may name a link. A file's folder is then the real one, where its side files are."""
    if not path.is_file():
        return path, path
    real = path.resolve()
    named = path.parent.resolve() / path.name
    file = named if "snapshots" in named.parts and real.parent.name == "blobs" else real  # a blob's name is a hash
    return file.parent, file


def _find(root: Path, path: Path) -> dict[Format, list[Path]]:
    if path.is_file():
        with inside(root, path).open("rb") as file:
            kind: Format | None = "hdf5" if file.read(8) == _HDF5_SIGNATURE else FILE_FORMATS.get(path.suffix.lower())
        return {kind: [path]} if kind else {}
    found: dict[Format, list[Path]] = defaultdict(list)
    folders, seen, searched = [path], set(), 0
    while folders:
        folder = folders.pop()
        if (real := os.path.realpath(folder)) in seen:  # through a link within the dataset
            continue
        seen.add(real)
        if kind := next((kind for kind, mark in _MARKS.items() if (folder / mark).exists()), None):
            inside(root, folder / _MARKS[kind])
            found[kind].append(folder)
            searched = 0
            continue
        if (searched := searched + 1) > _MAX_SEARCHED_FOLDERS:
            raise SourceError(f"{path} has too many folders to search. Give the dataset's own folder.")
        # Links come first, and so are searched last: a folder keeps its own name.
        for entry in sorted(os.scandir(folder), key=lambda entry: (not entry.is_symlink(), entry.name)):
            if entry.name.startswith(".") or entry.name == "__MACOSX":
                continue
            child, kind = folder / entry.name, FILE_FORMATS.get(os.path.splitext(entry.name)[1].lower())
            if entry.is_symlink() and (kind or entry.is_dir()):
                inside(root, child)
            if entry.is_dir():
                folders.append(child)
            elif kind and entry.is_file():
                found[kind].append(child)
                searched = 0
    return {kind: _without_second_names(places) for kind, places in found.items()}


def _without_second_names(places: list[Path]) -> list[Path]:
    """Leaves out a link, such as latest.hdf5, to another of these files."""
    own = {os.path.realpath(place) for place in places if not place.is_symlink()}
    return [place for place in places if not place.is_symlink() or os.path.realpath(place) not in own]
