"""Copies the recordings of a Rollyard download, after reading each one through."""

import shutil
from collections.abc import Sequence
from pathlib import Path

from episodes.formats.importing import Imported, require_length
from episodes.formats.sources import SourceError, Warnings, inside, read_json, reading
from episodes.recorder import write_info
from rollyard import recording
from rollyard.recording import EpisodeInfo, Recording, RecordingError
from rollyard.specs import Specs

_OTHER_SPECS = "Left out, for other cameras, state, actions or rate than the first episode's"


class Copier:
    def __init__(self, folders: Sequence[Path], warnings: Warnings, specs: Specs | None = None) -> None:
        """Without `specs`, the first usable recording sets them."""
        self._folders, self._warnings, self.specs = folders, warnings, specs

    def convert(self, target: Path, start: int, stop: int) -> Imported:
        for number, folder in enumerate(self._folders[start:stop], start):
            original = read_recording(folder)
            if original.info.outcome == "error" or original.info.steps < 1:
                self._warnings.about(folder.name, "Left out, for an error or no steps")
            elif self.specs and original.info.specs != self.specs:
                self._warnings.about(folder.name, _OTHER_SPECS)
            else:
                require_length(folder.name, original.info.steps)
                self.specs = original.info.specs
                yield target / f"{number:06}", _copy(original, target / f"{number:06}")


def in_manifest_order(folders: list[Path]) -> list[Path]:
    """A dataset's order decides what training draws, and the folders' names do not keep it."""
    manifest = folders[0].parent.with_name("manifest.json") if folders[0].parent.name == "episodes" else None
    if manifest is None or not manifest.is_file():
        return folders
    with reading(manifest.name):
        places = {
            entry["folder"]: place
            for place, entry in enumerate(read_json(inside(manifest.parent, manifest))["episodes"])
        }
    return sorted(folders, key=lambda folder: places.get(f"episodes/{folder.name}", len(places)))


def read_recording(folder: Path) -> Recording:
    for file in folder.rglob("*"):
        inside(folder.parent, file)
    try:
        return Recording(folder)
    except RecordingError as error:
        raise SourceError(_shortened(error, folder)) from error


def _copy(original: Recording, target: Path) -> EpisodeInfo:
    """Only the files that the format defines come along."""
    info, folder = original.info, original.folder
    try:
        _check(original)
    except (ValueError, KeyError) as error:
        named = _shortened(error, folder)
        raise SourceError(named if isinstance(error, RecordingError) else f"{folder.name}: {named}.") from error
    cameras = [camera for camera, steps in info.frame_steps.items() if steps]
    names = [recording.STEPS_FILE, *map(recording.stream_file, info.streams)]
    names += {file(camera) for camera in cameras for file in (recording.frames_file, info.browser_file)}
    if cameras:
        names.append(recording.POSTER_FILE)
    for name in names:
        if not (folder / name).is_file():
            raise SourceError(f"{folder.name}/{name} is missing.")
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(folder / name, target / name)
    return write_info(target, info)


def _check(original: Recording) -> None:
    info, specs = original.info, original.specs
    states, actions = original.states, original.actions
    if actions.shape != (info.steps, specs.action.size) or original.labels.shape != actions.shape:
        raise ValueError(f"{recording.STEPS_FILE} does not hold the {info.steps} actions that it should")
    if states.shape not in ((info.steps, specs.state.size), (info.steps + 1, specs.state.size)):
        raise ValueError(f"{recording.STEPS_FILE} does not hold a state for each step")
    sizes = {camera.name: (camera.height, camera.width, 3) for camera in specs.cameras}
    for camera in sizes:
        if not info.frame_steps.get(camera) and (original.folder / recording.frames_file(camera)).exists():
            raise ValueError(f"it does not say which steps the frames of '{camera}' belong to")
    for camera, steps in info.frame_steps.items():
        if steps != sorted(set(steps).intersection(range(len(states)))):
            raise ValueError(f"the frames of '{camera}' belong to steps that it does not have")
        if any(pixels.shape != sizes.get(camera) for _, pixels in original.frames(camera)):
            raise ValueError(f"the frames of '{camera}' have another size than its specs say")
    for name in info.streams:
        original.stream(name)
    _ = original.positions


def _shortened(error: Exception, folder: Path) -> str:
    """The message without the worker's scratch path, which means nothing to the user."""
    return str(error).replace(f"{folder.parent}/", "")
