"""Recognises the pointers that `git clone` leaves in place of large files when Git LFS is not installed."""

import os
from collections.abc import Collection
from pathlib import Path

_POINTER = b"version https://git-lfs.github.com/spec/"
_LARGEST_POINTER_BYTES = 1024
_MOST_SEARCHED = 20_000  # files and folders, far more than any model's weights have


def pointer_problem(path: Path, name: object) -> str | None:
    """A message that calls the file `name`, if it is such a pointer."""
    if not path.is_file() or path.stat().st_size > _LARGEST_POINTER_BYTES:
        return None
    return contents_problem(path.read_bytes(), name)


def contents_problem(contents: bytes, name: object) -> str | None:
    if len(contents) > _LARGEST_POINTER_BYTES or not contents.startswith(_POINTER):
        return None
    return f"{name} is a Git LFS pointer, not the file itself. Run `git lfs pull` in its repository."


def pointer_within(path: Path, leaving_out: Collection[str] = ()) -> str | None:
    """A message about the first pointer in a folder, or about a file that is one."""
    searched = 0
    for folder, folders, files in os.walk(path):
        folders[:] = sorted(set(folders) - {".git", *leaving_out})
        if (searched := searched + len(folders) + len(files)) > _MOST_SEARCHED:
            break
        for name in sorted(set(files) - set(leaving_out)):
            if problem := pointer_problem(file := Path(folder, name), file):
                return problem
    return pointer_problem(path, path)
