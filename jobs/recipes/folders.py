"""Finds the finished checkpoints in an external tool's experiment folder, and takes their weights."""

import os
import shutil
from collections.abc import Collection
from pathlib import Path

from jobs.recipes.schema import Checkpoints
from jobs.storage.folder import copy_files


def finished(rules: Checkpoints, experiment: Path, *, live: bool = False) -> dict[int, Path]:
    """Maps each step to its folder, in order. A trainer that is `live` may be in the middle of writing one."""
    parent = experiment / rules.folder
    found = {step: folder for folder in parent.glob("*") if (step := _step(rules, folder)) is not None}
    if rules.newest and (live or (parent / rules.newest).is_symlink()):
        newest = _step(rules, (parent / rules.newest).resolve())
        found = {step: folder for step, folder in found.items() if newest is not None and step <= newest}
    return dict(sorted(found.items()))


def registrable(rules: Checkpoints | None, folder: Path) -> dict[int, Path]:
    """`folder` is an experiment, its folder of checkpoints, or one checkpoint. Without rules, it is one checkpoint."""
    if rules is None:
        return {0: folder}
    if _is_whole(rules, folder):
        return {_step(rules, folder) or 0: folder}
    return finished(rules, folder) or finished(rules.model_copy(update={"folder": "."}), folder)


def take_weights(rules: Checkpoints | None, source: Path, target: Path) -> None:
    """Copies the weights. A link would change beneath its results whenever the source is written in place."""
    leave_out = rules.leave_out if rules else ()
    before = _versions(source, leave_out)
    if source.is_file():
        target.mkdir(parents=True)
        shutil.copyfile(source, target / source.name)
    else:
        copy_files(source, target, leave_out)
    if _versions(source, leave_out) != before:
        raise OSError("its files changed while they were copied. Wait until the trainer has saved it, then retry")


def _versions(folder: Path, leaving_out: Collection[str] = ()) -> dict[Path, tuple[int, int]]:
    """Maps each file to its size and the time at which it was last written."""
    found: dict[Path, tuple[int, int]] = {}
    for entry in [folder] if folder.is_file() else folder.iterdir():
        if entry.name not in leaving_out:
            status = entry.stat()
            found |= _versions(entry) if entry.is_dir() else {entry: (status.st_size, status.st_mtime_ns)}
    return found


def _step(rules: Checkpoints, folder: Path) -> int | None:
    match = rules.name.fullmatch(folder.name)
    whole = match and match["step"].isdecimal() and int(match["step"]) < 2**31 and _is_whole(rules, folder)
    return int(match["step"]) if match and whole else None


def _is_whole(rules: Checkpoints, folder: Path) -> bool:
    return any(os.path.exists(folder / name) for name in rules.finished)
