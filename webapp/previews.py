"""What the first episode of a source shows, before it is imported."""

from contextlib import closing
from dataclasses import dataclass, field
from itertools import groupby, islice
from pathlib import Path

import numpy as np
from PIL import Image

from episodes.formats.read_rollyard import read_recording
from episodes.formats.sources import Source, SourceEpisode, SourceError
from jobs.serving.preflight import data_url

_THUMBNAIL_PIXELS = 320
_SHOWN_VALUES = 6
_WIDEST_READ = 1024  # values a step; a whole episode of a scan may be too large to read


@dataclass(frozen=True)
class Camera:
    key: str
    picture: str = ""  # a data: URL; empty if the first episode lacks this camera
    size: str = ""


@dataclass(frozen=True)
class Vector:
    key: str
    size: int
    first: str  # its values at the first step


@dataclass
class Preview:
    title: str
    count: int
    cameras: list[Camera] = field(default_factory=list)
    vectors: list[Vector] = field(default_factory=list)
    texts: dict[str, str] = field(default_factory=dict)  # a text that changes on the way is given in full


def of_source(source: Source) -> Preview:
    seen = Preview(source.title, source.count)
    with closing(source.episodes()) as episodes:
        episode = next(episodes, None)
        if episode is None:
            raise SourceError("It holds no episode.")
        for name, key in source.keys.items():
            if key.kind == "camera":
                seen.cameras.append(_camera(episode, name))
            elif key.kind == "text":
                seen.texts[name] = " → ".join(text for text, _ in groupby(filter(None, episode.texts(name))))
            else:
                values = episode.vector(name) if key.size <= _WIDEST_READ else None
                seen.vectors.append(Vector(name, key.size, _first_values(values)))
    return seen


def of_recordings(folders: list[Path]) -> Preview:
    info = read_recording(folders[0]).info
    return Preview("Rollyard download", len(folders), texts={"task": info.task, "prompt": info.prompt})


def _camera(episode: SourceEpisode, key: str) -> Camera:
    frames = episode.frames(key)
    if frames is None:
        return Camera(key)
    with closing(frames):
        pixels = next((each for each in islice(frames, 100) if each is not None and each.size), None)
    if pixels is None:
        return Camera(key)
    picture = Image.fromarray(pixels)
    picture.thumbnail((_THUMBNAIL_PIXELS, _THUMBNAIL_PIXELS))
    return Camera(key, data_url(np.asarray(picture)), f"{pixels.shape[1]} × {pixels.shape[0]}")


def _number(value: float) -> str:
    return f"{value:.0f}" if 100 <= abs(value) < 1e9 else f"{value:.3g}"


def _first_values(values: np.ndarray | None) -> str:
    if values is None or not len(values) or values.dtype.kind not in "fiub":
        return ""
    shown = ", ".join(map(_number, values[0, :_SHOWN_VALUES].astype(float)))
    return f"{shown}, …" if values.shape[1] > _SHOWN_VALUES else shown
