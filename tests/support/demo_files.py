"""Values that say where they come from, and small HDF5 files of them."""

import io

import h5py
import numpy as np
from PIL import Image

from episodes.formats import key_choice
from episodes.formats.detect import open_source
from episodes.formats.sources import Warnings

LFS_POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0f' * 32}\nsize 123456\n"


def ramp(steps, size, episode=0):
    """[t, d] is episode + t / 10 + d / 1000."""
    return np.add.outer(episode + np.arange(steps) / 10, np.arange(size) / 1000).astype("f4")


def plain_frames(steps, red=200):
    """Every pixel of step t is (red, 20 t, 30)."""
    colours = np.array([(red, 20 * step, 30) for step in range(steps)], "u1")
    return np.tile(colours[:, None, None], (1, 16, 24, 1))


def encoded(pixels, kind="JPEG"):
    Image.fromarray(pixels).save(file := io.BytesIO(), kind, quality=95)
    return file.getvalue()


def padded(rows):
    width = max(map(len, rows)) + 7
    return np.array([list(row.ljust(width, b"\0")) for row in rows], "u1")


def write_h5(path, contents):
    """A key such as group@name is an attribute."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with h5py.File(path, "w") as file:
        for key, value in contents.items():
            group, is_attribute, name = key.partition("@")
            if is_attribute:
                file.require_group(group or "/").attrs[name] = value
            else:
                file[key] = value
    return path


def episode(group="", number=0, steps=4, **more):
    """The contents of a small episode, for `write_h5`."""
    contents = {"actions": -ramp(steps, 2, number), "obs/qpos": ramp(steps, 3, number), **more}
    return {f"{group}/{key}": value for key, value in contents.items()}


def opened(path):
    return open_source(str(path), path.parent / "downloads", Warnings())


def doubts(path, **corrections):
    return key_choice.doubts(opened(path), corrections)


def frames_of(recording, camera):
    return np.array([pixels for _, pixels in recording.frames(camera)])
