"""A storage in a folder, which several hosts may have mounted."""

import errno
import os
import shutil
import tempfile
from collections.abc import Collection
from pathlib import Path, PurePosixPath

from jobs.storage.base import Storage


class FolderStorage(Storage):
    def local_path(self, path: str) -> Path:
        return self.root / path

    local_file = local_path

    def address(self, path: str) -> str:
        return str(self.root / path)

    def put_folder(self, folder: Path, path: str) -> None:
        target = self.root / path
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            folder.rename(target)
        except OSError as error:
            if error.errno != errno.EXDEV:
                raise
            copy_files(folder, target)
            shutil.rmtree(folder)
        for each in (*target.rglob("*"), target, *target.parents[: len(PurePosixPath(path).parts)]):
            flush(each)

    def shared_folders_in(self, path: str) -> list[str]:
        return self.folders_in(path)

    def is_shared(self, path: str) -> bool:
        return (self.root / path).exists()

    def replace_hard_links(self, path: str) -> None:
        for _, file in self.files_in(path):
            if file.stat().st_nlink > 1:
                if shutil.disk_usage(file).free < 2 * file.stat().st_size:  # trying would fill the disk under a run
                    raise OSError(errno.ENOSPC, "There is too little room for a copy", str(file))
                with tempfile.TemporaryDirectory(dir=self.root) as folder:
                    flush(copy := Path(shutil.copyfile(file, Path(folder) / "copy")))
                    copy.replace(file)


def copy_files(source: Path, target: Path, leaving_out: Collection[str] = ()) -> None:
    """Unlike shutil.copytree, it stops at the first error, so that a full disk is told as one. It follows links."""
    target.mkdir(parents=True)
    for entry in source.iterdir():
        if entry.name not in leaving_out:
            (copy_files if entry.is_dir() else shutil.copyfile)(entry, target / entry.name)


def flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
