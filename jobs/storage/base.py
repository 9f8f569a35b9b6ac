"""The interface of a storage. Records hold paths relative to it, and a stored folder never changes."""

import errno
import os
import re
import shutil
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path


class Storage(ABC):
    """Each host has a folder `root`. It is the storage itself, or holds just the files that stay on this host."""

    has_host_files = False  # whether each host has work folders and caches that the others cannot see

    def __init__(self, root: Path) -> None:
        self.root = root

    @abstractmethod
    def local_path(self, path: str) -> Path:
        """A path on this host at which a stored folder can be read."""

    @abstractmethod
    def local_file(self, path: str) -> Path:
        """One stored file, without the rest of its folder. It may not exist."""

    @abstractmethod
    def address(self, path: str) -> str:
        """The path or URL at which a user finds it."""

    @abstractmethod
    def put_folder(self, folder: Path, path: str) -> None:
        """Moves a finished folder into storage. It is safely stored on return, so a commit may then refer to it."""

    @abstractmethod
    def shared_folders_in(self, path: str) -> list[str]:
        """The folders that every host sees."""

    @abstractmethod
    def is_shared(self, path: str) -> bool:
        """Whether every host sees this folder."""

    def publish(self, path: str) -> None:  # noqa: B027 (optional)
        """Lets other hosts read a finished file or folder at its `working_path`."""

    def replace_hard_links(self, path: str) -> None:  # noqa: B027 (optional)
        """Gives each file that shares its bytes with another a copy of its own."""

    def trim_copies(self) -> None:  # noqa: B027 (optional)
        """Frees the space that this host's copies of stored folders take beyond their limit."""

    def working_path(self, path: str) -> Path:
        """A path on this host for files that change or can be made again."""
        return self.root / path

    def files_in(self, path: str) -> Iterator[tuple[str, Path]]:
        """Yields each file's name within the folder and its local path, in order. An empty path has no files."""
        return _files(self.local_path(path)) if path else iter(())

    def present_files_in(self, path: str) -> Iterator[tuple[str, Path]]:
        """Like `files_in`, for a folder that can gain files, so that a host's copy of it may be out of date."""
        return _files(self.working_path(path))

    def folders_in(self, path: str) -> list[str]:
        return sorted(entry.name for entry in self.working_path(path).glob("*/"))

    def numbers_in(self, path: str) -> list[int]:
        """The names of the folders that are named by a record's id."""
        return sorted(int(name) for name in self.folders_in(path) if re.fullmatch("[1-9][0-9]{0,14}", name))

    def exists(self, path: str) -> bool:
        return self.working_path(path).exists() or self.is_shared(path)

    def size_of(self, path: str) -> int:
        return bytes_in(self.working_path(path))

    def move_folder(self, source: str, target: str) -> None:
        """Moves a folder, even while another host is making the same move."""
        here, there = self.working_path(source), self.working_path(target)
        if not here.exists():
            return
        there.parent.mkdir(parents=True, exist_ok=True)
        with suppress(FileNotFoundError):
            if there.exists():  # an earlier move was cut short, or brought only a part
                shutil.copytree(here, there, copy_function=os.replace, dirs_exist_ok=True)
                shutil.rmtree(here)
            else:
                here.rename(there)

    def delete_folder(self, path: str) -> None:
        """Deletes at once. Committed files must be deleted through jobs.storage.artifacts."""
        while path and self.working_path(path).exists():
            with suppress(FileNotFoundError):  # another process is deleting it too
                shutil.rmtree(self.working_path(path))

    def delete_if_empty(self, path: str) -> None:
        try:
            self.working_path(path).rmdir()
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.ENOTEMPTY, errno.ENOTDIR):
                raise


def bytes_in(folder: Path) -> int:
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())


def _files(folder: Path) -> Iterator[tuple[str, Path]]:
    return ((file.relative_to(folder).as_posix(), file) for file in sorted(folder.rglob("*")) if file.is_file())
