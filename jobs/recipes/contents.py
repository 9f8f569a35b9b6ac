"""Checks that an external tool's checkpoint has real files, and all that its server needs."""

import json
import os
from collections.abc import Collection, Iterator
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath
from typing import Any

from jobs.recipes.schema import Checkpoints, Need
from rollyard.lfs import pointer_problem

_LARGEST_LISTING_BYTES = 2**24


class UnusableCheckpoint(OSError):
    pass


def left_out(rules: Checkpoints | None) -> tuple[str, ...]:
    """A clone's history holds the weights a second time, and its address may hold a token."""
    return (".git", *(rules.leave_out if rules else ()))


def files_of(rules: Checkpoints | None, source: Path) -> list[Path]:
    """The files to copy, with links followed. Raises UnusableCheckpoint for anything that only looks like one."""
    return list(_files(source, left_out(rules), ()))


def check(rules: Checkpoints | None, source: Path) -> None:
    """Raises OSError if it cannot be copied or served."""
    files = {file.relative_to(source).as_posix(): file for file in files_of(rules, source)}
    if rules is None:
        return
    if problem := unmet_need(rules, files):
        raise UnusableCheckpoint(f"{source} {problem}")
    for need in rules.needs:
        for name in _matching(need, files) if need.names else ():
            for other in _named_in(files[name], need.names):
                if (PurePosixPath(name).parent / other).as_posix() not in files:
                    raise UnusableCheckpoint(f"{source} cannot be served without {other:.200}, which {name} names.")


def unmet_need(rules: Checkpoints, names: Collection[str]) -> str | None:
    """The rest of a sentence about a checkpoint that has files of these names."""
    unmet = (need for need in rules.needs if not _matching(need, names))
    return next((f"cannot be served without {need.file}. {need.advice}".strip() for need in unmet), None)


def adapter_problem(rules: Checkpoints, names: Collection[str]) -> str | None:
    """The same, for one that has no whole model."""
    if adapter := next((name for name in rules.adapters if name in names), None):
        return f"holds an adapter ({adapter}), and no whole model. Merge it into its base model first."
    return None


def link_problem(path: Path) -> str | None:
    if path.is_symlink() and not path.exists():
        return f"{path} is a link to {path.readlink()}, which does not exist."
    return None


def _files(path: Path, leaving_out: Collection[str], above: tuple[Path, ...]) -> Iterator[Path]:
    if problem := link_problem(path) or pointer_problem(path, path):
        raise UnusableCheckpoint(problem)
    if path.is_file():
        yield path
    elif not path.is_dir():
        raise UnusableCheckpoint(f"{path} is neither a file nor a folder.")
    else:
        real = Path(os.path.realpath(path))
        if any(each.is_relative_to(real) for each in above):
            raise UnusableCheckpoint(f"{path} is a link to a folder that holds it, so a copy would never end.")
        for entry in sorted(path.iterdir()):
            if entry.name not in leaving_out:
                yield from _files(entry, (), (*above, real))


def _matching(need: Need, names: Collection[str]) -> list[str]:
    return [name for name in names if fnmatchcase(f"/{name}", f"*/{need.file}")]


def _named_in(file: Path, key: str) -> list[str]:
    """The texts under this key, at any depth."""
    found: list[Any] = []
    try:
        with file.open("rb") as opened:
            json.loads(opened.read(_LARGEST_LISTING_BYTES), object_hook=lambda entries: found.append(entries.get(key)))
    except (ValueError, RecursionError) as error:
        raise UnusableCheckpoint(f"Cannot read {file}: {error}.") from error
    return [each for each in found if isinstance(each, str)]
