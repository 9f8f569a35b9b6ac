"""Finds the episodes of an HDF5 file and their datasets, without ever leaving the file."""

import re
from collections.abc import Iterator
from itertools import count, pairwise
from pathlib import Path
from typing import Any, NamedTuple

import h5py
import numpy as np

from episodes.formats import arrays
from episodes.formats.hdf5.naming import EPISODE_NAME
from episodes.formats.sources import natural_order

_STEP_MEMBERS = ("action", "actions", "obs", "observation", "observations")
_ARM = re.compile(r"(left|right)(_?(arm|hand|robot))?|(robot|arm|agent)_?(\d|left|right)?|leader|follower", re.I)
_STEP = re.compile(r"(time_?step|step|frame)[_-]?\d+", re.I)
_DEVICE = re.compile(r"cam|image|img|sensor|video", re.I)
_NOT_DATA = re.compile(
    r"meta(data)?|masks?|config|infos?|(\w+_)?stat(istic)?s|env(_[a-z_]+)?|normali[sz](ation|er)|calibration", re.I
)
_EPISODE_NUMBERS = ("episode_index", "episode_idx", "episode_id", "episode_ids")
_FIRST_FLAGS = ("is_first", "episode_starts")
_LAST_FLAGS = ("terminals", "timeouts")
_DONE_FLAGS = ("terminations", "truncations", "terminated", "truncated", "dones", "done")  # they may follow success
_NEXT_OBSERVATIONS = ("next_obs", "next_observations")  # they repeat the observations, a step later
_MAX_DEPTH = 8
_MAX_MEMBERS = 10_000  # of one episode; links let a small file unfold without end


class Place(NamedTuple):
    group: str  # its path, which is empty for the file's root
    rows: tuple[int, int] | None = None  # where a group holds several episodes end to end
    number: int = 0  # among those
    total: int = 1


def find_episodes(file: h5py.File, *, alone: bool) -> list[Place]:
    """A file that is not `alone` in its dataset is likelier to be one episode."""
    groups = _episodes_of_data(file) or list(_episode_groups(file, "", set())) or [""]
    if len(groups) == 1 and (ends := _episode_ends(file, groups[0], alone)):
        return [Place(groups[0], rows, number, len(ends)) for number, rows in enumerate(pairwise([0, *ends]))]
    return [Place(group) for group in groups]


def lineage(file: h5py.File, path: str) -> list[h5py.Group]:
    """The group at `path`, and then its parents."""
    groups = [file]
    for name in filter(None, path.split("/")):
        groups.insert(0, member(groups[0], name))
        if not isinstance(groups[0], h5py.Group):
            raise ValueError(f"/{path} is named like an episode, but is no group")
    return groups


def member(group: h5py.Group, name: str) -> Any:
    """HDF5 can point into other files, which would let an upload read this machine's."""
    link = group.get(name, getlink=True)
    if link is None:
        return None
    found = None if isinstance(link, h5py.ExternalLink) else group[name]
    elsewhere = found is None or found.id.fileno != group.id.fileno
    if elsewhere or (isinstance(found, h5py.Dataset) and (found.external or found.is_virtual)):
        raise ValueError(f"{group.name.rstrip('/')}/{name} refers to another file")
    return found


def datasets(episode: h5py.Group) -> dict[str, h5py.Dataset]:
    """By their paths inside the group."""
    visits = count()

    def walk(group: h5py.Group, prefix: str) -> Iterator[tuple[str, h5py.Dataset]]:
        for name in group:
            if next(visits) > _MAX_MEMBERS:
                raise ValueError(f"{episode.name} has more than {_MAX_MEMBERS:,} members, too many for one episode")
            found = None if name in _NEXT_OBSERVATIONS else member(group, name)
            if isinstance(found, h5py.Dataset) and found.shape is not None:
                yield f"{prefix}{name}", found
            elif isinstance(found, h5py.Group) and prefix.count("/") < _MAX_DEPTH:
                yield from walk(found, f"{prefix}{name}/")

    return dict(walk(episode, ""))


def _episodes_of_data(file: h5py.File) -> list[str]:
    """Beside a group `data` of episodes, only what is named like an episode is one, whatever it holds."""
    groups = {name: each for name in file if isinstance(each := member(file, name), h5py.Group)}
    seen: set[h5py.Group] = {file}
    found = list(_episode_groups(groups.pop("data"), "data", seen)) if "data" in groups else []
    if found in ([], ["data"]):
        return []
    beside = (path for name, group in groups.items() for path in _episode_groups(group, name, seen))
    named = (path for path in beside if EPISODE_NAME.fullmatch(path.rpartition("/")[2]))
    return found + sorted((path for path in named if not _NOT_DATA.fullmatch(path.split("/")[0])), key=natural_order)


def _episode_groups(group: h5py.Group, path: str, seen: set[h5py.Group]) -> Iterator[str]:
    """An episode is a group with actions or observations, or else the innermost one that is named like an episode."""
    if group in seen or path.count("/") > _MAX_DEPTH:
        return
    seen.add(group)
    names = sorted(group, key=natural_order)
    if any(name in _STEP_MEMBERS for name in names) and not any(map(EPISODE_NAME.fullmatch, names)):
        yield path
        return
    found: list[str] = []
    others: list[str] = []  # the groups and tables in which no episode was found
    series = set()  # once demo_0 is an episode, so is every demo_<n>, unopened
    for name in names:
        inner, stem = f"{path}/{name}".lstrip("/"), name.rstrip("0123456789")
        if stem in series and stem != name:
            found.append(inner)
        elif _NOT_DATA.fullmatch(name) and name.lower().partition("_")[0] != "env":  # env_a may hold episodes
            continue
        elif isinstance(child := member(group, name), h5py.Group) and name not in _STEP_MEMBERS:
            within = list(_episode_groups(child, inner, seen))
            if within == [inner] and _STEP.fullmatch(name):
                raise ValueError(f"it has a group for each step, such as /{inner}, and not an array for each key")
            if within == [inner] and _ARM.fullmatch(name):
                yield path
                return
            if within == [inner] and EPISODE_NAME.fullmatch(name):
                series.add(stem)
            found += within
            others += [] if within or _NOT_DATA.fullmatch(name) else [name]
        elif isinstance(child, h5py.Dataset) and child.ndim > 1:
            others.append(name)
    if len(found) == 1 and others and _is_branch(path, found[0]):
        found = [path]  # as with teleop/action beside cameras/
    if not found and path in ("", "data") and _is_series(others):
        found = [f"{path}/{name}".lstrip("/") for name in others]
    named = EPISODE_NAME.fullmatch(path.rpartition("/")[2]) and not _is_part(group)
    yield from found or ([path] if named or any(name in _STEP_MEMBERS for name in names) else [])


def _is_branch(path: str, inner: str) -> bool:
    parent, _, name = inner.rpartition("/")
    return parent == path and not EPISODE_NAME.fullmatch(name)


def _is_series(names: list[str]) -> bool:
    """Such as run_1 and run_2, whatever they hold."""
    stems = {name.rstrip("0123456789") for name in names}
    alike = len(names) > 1 and len(stems) == 1 and not stems.intersection(names)
    return alike and not _DEVICE.search(names[0]) and not _ARM.fullmatch(names[0]) and not _STEP.fullmatch(names[0])


def _is_part(group: h5py.Group) -> bool:
    """A bare number also names the cameras or sensors of one episode, as in cameras/0."""
    parent, _, name = group.name.rpartition("/")
    return name.isdigit() and bool(_DEVICE.search(parent))


def _episode_ends(file: h5py.File, path: str, alone: bool) -> list[int]:
    """Replay buffers list where their episodes end, number each row's, or flag them. Empty for a single episode."""
    group = lineage(file, path)[0]
    meta = member(file, "meta")
    listed = _column(group, "episode_ends")
    if listed is None and isinstance(meta, h5py.Group):
        listed = _column(meta, "episode_ends")
    if listed is not None:
        return arrays.checked_ends(listed)
    if "/" in path or EPISODE_NAME.fullmatch(path or Path(file.filename).stem):
        return []  # within one demonstration, a flag may go up and down

    def columns(*names: str) -> list[np.ndarray]:
        found = (_column(group, name) for name in names)
        return [each.ravel() for each in found if each is not None and each.size == len(each) > 1]

    if numbers := columns(*_EPISODE_NUMBERS):
        after = numbers[0][1:] != numbers[0][:-1]
    elif firsts := columns(*_FIRST_FLAGS):
        after = firsts[0][1:] != 0
    elif lasts := columns("is_last") or columns(*_LAST_FLAGS, *(_DONE_FLAGS if alone else ())):
        last = np.any([flags[: min(map(len, lasts))] for flags in lasts], axis=0)
        after = last[:-1] & ~last[1:]  # a flag may stay up for an episode's last steps
    else:
        return []
    return [*(np.flatnonzero(after) + 1).tolist(), len(after) + 1] if after.any() else []


def _column(group: h5py.Group, name: str) -> np.ndarray | None:
    found = member(group, name)
    if not isinstance(found, h5py.Dataset) or not found.shape or found.dtype.kind not in "fiub":
        return None
    arrays.require_vector_size(found.shape)
    return found[()]
