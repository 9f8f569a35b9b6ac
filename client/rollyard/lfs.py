"""Recognises the pointers that `git clone` leaves in place of large files when Git LFS is not installed."""

from pathlib import Path

_POINTER = b"version https://git-lfs.github.com/spec/"
_LARGEST_POINTER_BYTES = 1024


def pointer_problem(path: Path, name: object) -> str | None:
    """A message that calls the file `name`, if it is such a pointer."""
    if not path.is_file() or path.stat().st_size > _LARGEST_POINTER_BYTES or not path.read_bytes().startswith(_POINTER):
        return None
    return f"{name} is a Git LFS pointer, not the file itself. Run `git lfs pull` in its repository."
