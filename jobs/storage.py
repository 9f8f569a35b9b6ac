"""Stored files, in a folder or an S3 bucket. Lower layers only ever see local folders.

Records hold paths relative to the storage. A stored folder never changes, so a host may keep its copy of one.
"""

import errno
import os
import re
import shutil
import tempfile
from collections.abc import Collection, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING

from django.conf import settings

if TYPE_CHECKING:
    from jobs.bucket import Bucket

RUNS = "runs"


def in_bucket() -> bool:
    return bool(settings.STORAGE_URL)


def working_path(path: str) -> Path:
    """For files that change or can be made again. With a bucket, they stay on this host."""
    return Path(settings.MEDIA_ROOT) / path


def local_path(path: str) -> Path:
    """A stored folder, to read."""
    return _bucket().copy_of_folder(path) if in_bucket() and path else working_path(path)


def local_file(path: str) -> Path:
    """One stored file, without the rest of its folder. It may not exist."""
    return _bucket().copy_of_file(path) if in_bucket() else working_path(path)


def address(path: str) -> str:
    """Where a user finds it."""
    return f"{settings.STORAGE_URL}/{path}" if in_bucket() else str(working_path(path))


def put_folder(folder: Path, path: str) -> None:
    """Moves a finished folder into storage. It is on the disk when this returns, so a commit may then refer to it."""
    if in_bucket():
        _bucket().upload(folder, path)
        shutil.rmtree(folder)
        return
    target = working_path(path)
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        folder.rename(target)
    except OSError as error:
        if error.errno != errno.EXDEV:
            raise
        copy_files(folder, target)
        shutil.rmtree(folder)
    for each in (*target.rglob("*"), target, *target.parents[: len(PurePosixPath(path).parts)]):
        _flush(each)


def copy_files(source: Path, target: Path, leaving_out: Collection[str] = ()) -> None:
    """Unlike shutil.copytree, it stops at the first error, so that a full disk is told as one. It follows links."""
    target.mkdir(parents=True)
    for entry in source.iterdir():
        if entry.name in leaving_out:
            continue
        if entry.is_dir():
            copy_files(entry, target / entry.name)
        else:
            shutil.copyfile(entry, target / entry.name)


def move_folder(source: str, target: str) -> None:
    """Within the storage. Another host may be making the same move."""
    if in_bucket():
        _bucket().move(source, target)
    here, there = working_path(source), working_path(target)
    if not here.exists():
        return
    there.parent.mkdir(parents=True, exist_ok=True)
    with suppress(FileNotFoundError):
        if there.exists():  # an earlier move was cut short, or brought only a part
            shutil.copytree(here, there, copy_function=os.replace, dirs_exist_ok=True)
            shutil.rmtree(here)
        else:
            here.rename(there)


def replace_hard_links(path: str) -> None:
    """Gives each file that shares its bytes with another a copy of its own. A bucket has only copies."""
    for file in list(working_path(path).rglob("*")) if path and not in_bucket() else ():
        if file.is_file() and file.stat().st_nlink > 1:
            if shutil.disk_usage(file).free < 2 * file.stat().st_size:  # trying would fill the disk under a run
                raise OSError(errno.ENOSPC, "There is too little room for a copy", str(file))
            with tempfile.TemporaryDirectory(dir=working_path("")) as folder:
                _flush(copy := Path(shutil.copyfile(file, Path(folder) / "copy")))
                copy.replace(file)


def publish(path: str) -> None:
    """Lets other hosts read a finished file or folder at its `working_path`."""
    if in_bucket():
        _bucket().upload(working_path(path), path)


def files_in(path: str) -> Iterator[tuple[str, Path]]:
    """(name within the folder, file), in a fixed order."""
    if not path:  # no path means no files, and not the whole storage
        return
    root = local_path(path)
    for file in sorted(root.rglob("*")):
        if file.is_file():
            yield file.relative_to(root).as_posix(), file


def present_files_in(path: str) -> Iterator[tuple[str, Path]]:
    """Like `files_in`, for a folder that can gain files, so that this host's copy of the whole may be out of date."""
    for file in sorted((root := working_path(path)).rglob("*")):
        if file.is_file():
            yield file.relative_to(root).as_posix(), file
    for key in sorted(_bucket().sizes_in(path)) if in_bucket() else ():
        yield key.removeprefix(f"{path}/"), local_file(key)


def folders_in(path: str) -> list[str]:
    here = [entry.name for entry in working_path(path).glob("*/")]
    return sorted({*here, *(_bucket().folders_in(path) if in_bucket() else ())})


def shared_folders_in(path: str) -> list[str]:
    """Those that every host sees. With a bucket, that leaves out what this host keeps in its home."""
    return _bucket().folders_in(path) if in_bucket() else folders_in(path)


def is_shared(path: str) -> bool:
    """Whether every host sees this folder."""
    return _bucket().holds(path) if in_bucket() else working_path(path).exists()


def numbers_in(path: str) -> list[int]:
    """Of the folders that are named by a record's id."""
    return sorted(int(name) for name in folders_in(path) if re.fullmatch("[1-9][0-9]{0,14}", name))


def exists(path: str) -> bool:
    return working_path(path).exists() or is_shared(path)


def size_of(path: str) -> int:
    return bytes_in(working_path(path)) + (sum(_bucket().sizes_in(path).values()) if in_bucket() else 0)


def bytes_in(folder: Path) -> int:
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())


def delete_folder(path: str) -> None:
    """Committed files go through jobs.artifacts."""
    if path and in_bucket():
        _bucket().delete(path)
    while path and working_path(path).exists():
        with suppress(FileNotFoundError):  # another process is deleting it too
            shutil.rmtree(working_path(path))


def delete_if_empty(path: str) -> None:
    try:
        working_path(path).rmdir()
    except OSError as error:
        if error.errno not in (errno.ENOENT, errno.ENOTEMPTY, errno.ENOTDIR):
            raise


def trim_copies() -> None:
    if in_bucket():
        _bucket().trim(settings.CACHE_LIMIT_BYTES)


def plans_folder(checkpoint_id: int) -> str:
    """What a base policy planned on some episodes, kept for the next head."""
    return f"plans/{checkpoint_id}"


def features_folder(dataset_id: int) -> str:
    """What vision-language models made of its frames, kept for the next controller."""
    return f"features/{dataset_id}"


def run_folder(run_id: int) -> str:
    return f"{RUNS}/{run_id}"


def work_folder(run_id: int) -> str:
    """Where an external trainer works. It outlives an attempt, so that the next can resume."""
    return f"{run_folder(run_id)}/work"


def run_number(path: str) -> int | None:
    """Of the run whose folder holds this path."""
    found = re.match(rf"{RUNS}/([0-9]{{1,15}})(/|$)", path)
    return int(found[1]) if found else None


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@cache
def _bucket() -> "Bucket":
    from jobs.bucket import Bucket  # boto3 is slow to import

    return Bucket(settings.STORAGE_URL, settings.ROLLYARD_HOME / "cache" / "storage")
