"""Stored files. Lower layers only ever see local folders; records hold paths relative to the storage."""

import shutil
from collections.abc import Iterator
from pathlib import Path

from django.core.files.storage import default_storage


def local_path(path: str) -> Path:
    return Path(default_storage.path(path))


def put_folder(folder: Path, path: str) -> int:
    """Moves a finished folder into storage and returns its size in bytes. Nothing refers to it until a commit."""
    target = local_path(path)
    target.parent.mkdir(parents=True, exist_ok=True)
    shutil.move(folder, target)
    return sum(file.stat().st_size for _, file in files_in(path))


def files_in(path: str) -> Iterator[tuple[str, Path]]:
    """(name within the folder, file), in a fixed order."""
    root = local_path(path)
    for file in sorted(root.rglob("*")) if path else ():  # no path means no files, and not the whole storage
        if file.is_file():
            yield file.relative_to(root).as_posix(), file


def delete_folder(path: str) -> None:
    if path and local_path(path).exists():
        shutil.rmtree(local_path(path))


def plans_folder(checkpoint_id: int) -> str:
    """What a base policy planned on some episodes, kept for the next head."""
    return f"plans/{checkpoint_id}"


def features_folder(dataset_id: int) -> str:
    """What vision-language models made of its frames, kept for the next controller."""
    return f"features/{dataset_id}"


def run_folder(run_id: int) -> str:
    return f"runs/{run_id}"
