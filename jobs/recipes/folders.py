"""Finds the finished checkpoints in another tool's experiment folder, and takes their weights."""

import os
import shutil
from pathlib import Path

from jobs.recipes.schema import Checkpoints


def finished(rules: Checkpoints, experiment: Path, *, live: bool = False) -> dict[int, Path]:
    """Step → folder, in order. A trainer that is `live` may be in the middle of writing one."""
    parent = experiment / rules.folder
    found = {step: folder for folder in parent.glob("*") if (step := _step(rules, folder)) is not None}
    if rules.newest and (live or (parent / rules.newest).is_symlink()):
        newest = _step(rules, (parent / rules.newest).resolve())
        found = {step: folder for step, folder in found.items() if newest is not None and step <= newest}
    return dict(sorted(found.items()))


def registrable(rules: Checkpoints, folder: Path) -> dict[int, Path]:
    """`folder` is an experiment, its folder of checkpoints, or one checkpoint."""
    if _is_whole(rules, folder):
        return {_step(rules, folder) or 0: folder}
    return finished(rules, folder) or finished(rules.model_copy(update={"folder": "."}), folder)


def take_weights(rules: Checkpoints, source: Path, target: Path) -> None:
    """Hard links cost no time or space, and outlive a trainer's tidying. Across file systems it copies."""

    def link_or_copy(file: str, copy: str) -> None:
        try:
            os.link(os.path.realpath(file), copy)
        except OSError:
            shutil.copyfile(file, copy)

    def left_out(folder: str, names: list[str]) -> tuple[str, ...]:
        return rules.leave_out if Path(folder) == source else ()

    shutil.copytree(source, target, ignore=left_out, copy_function=link_or_copy)


def _step(rules: Checkpoints, folder: Path) -> int | None:
    match = rules.name.fullmatch(folder.name)
    whole = match and match["step"].isdecimal() and int(match["step"]) < 2**31 and _is_whole(rules, folder)
    return int(match["step"]) if match and whole else None


def _is_whole(rules: Checkpoints, folder: Path) -> bool:
    return any(os.path.exists(folder / name) for name in rules.finished)
