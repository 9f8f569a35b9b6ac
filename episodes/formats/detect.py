"""Finds the dataset in a file or folder, however many folders wrap it, and tells its format."""

from collections import defaultdict, deque
from collections.abc import Sequence
from pathlib import Path

from episodes.formats import lerobot_layout
from episodes.formats.lerobot_files import HUB, Folder, HubRepository
from episodes.formats.names import FILE_FORMATS, Format
from episodes.formats.read_hdf5 import Hdf5Source
from episodes.formats.read_lerobot import LeRobotSource
from episodes.formats.read_rlds import RldsSource
from episodes.formats.read_rollyard import in_manifest_order
from episodes.formats.sources import Source, SourceError, Warnings, natural_order, reading
from rollyard import recording
from rollyard.lfs import pointer_within

_HDF5_SIGNATURE = b"\x89HDF\r\n\x1a\n"
_MARKS: dict[Format, str] = {  # the file by which a folder is recognised
    "lerobot": lerobot_layout.INFO_FILE,
    "rlds": "features.json",
    "rollyard": recording.INFO_FILE,
}
_MAX_SEARCHED_FOLDERS = 2000
_EXPECTED = (
    "Rollyard reads .hdf5 files, RLDS (a folder with features.json), LeRobot (a folder with meta/info.json), "
    "its own downloads, and zips of these."
)


def open_source(
    path: str, downloads: Path, warnings: Warnings, wanted: Format | None = None, splits: Sequence[str] | None = None
) -> Source | list[Path]:
    """A Rollyard download needs no reader, and comes as its recordings' folders. Unpack a zip first."""
    if path.startswith(HUB):
        return LeRobotSource(HubRepository(path, downloads), warnings)
    name = Path(path).name
    with reading(name):
        found = _find(Path(path))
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
        return Hdf5Source(places, warnings)
    if len(places) > 1:
        some = ", ".join(str(place.relative_to(path)) for place in places[:5])
        raise SourceError(f"{name} holds {len(places)} datasets ({some}). Import them one by one.")
    with reading(name):
        return RldsSource(places[0], warnings, splits) if kind == "rlds" else LeRobotSource(Folder(places[0]), warnings)


def _find(path: Path) -> dict[Format, list[Path]]:
    if path.is_file():
        with path.open("rb") as file:
            kind: Format | None = "hdf5" if file.read(8) == _HDF5_SIGNATURE else FILE_FORMATS.get(path.suffix.lower())
        return {kind: [path]} if kind else {}
    found: dict[Format, list[Path]] = defaultdict(list)
    folders, searched = deque([path]), 0
    while folders:
        folder = folders.popleft()
        if kind := next((kind for kind, mark in _MARKS.items() if (folder / mark).is_file()), None):
            found[kind].append(folder)
            continue
        if (searched := searched + 1) > _MAX_SEARCHED_FOLDERS:
            raise SourceError(f"{path} has too many folders to search. Give the dataset's own folder.")
        for child in folder.iterdir():
            if child.name.startswith(".") or child.name == "__MACOSX":
                continue
            if child.is_dir():
                folders.append(child)
            elif child.suffix.lower() in FILE_FORMATS and child.is_file():
                found[FILE_FORMATS[child.suffix.lower()]].append(child)
    return dict(found)
