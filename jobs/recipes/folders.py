"""Finds the finished checkpoints in an external tool's experiment folder, and takes their weights."""

import os
import shutil
from itertools import islice
from pathlib import Path

from jobs.recipes import contents
from jobs.recipes.schema import Checkpoints
from jobs.storage.folder import copy_files

_MOST_SEARCHED_FOLDERS = 2000  # to explain a refusal


def finished(rules: Checkpoints, experiment: Path, *, live: bool = False) -> dict[int, Path]:
    """Maps each step to its folder, in order. A trainer that is `live` may be in the middle of writing one."""
    parent = experiment / rules.folder
    found = {step: folder for step, folder in _steps_in(rules, parent) if _is_whole(rules, folder)}
    if rules.newest:
        # By its name alone, since the checkpoint that the link names may have been deleted to save space.
        newest = _step(rules, _real(parent / rules.newest))
        if live or newest is not None:
            found = {step: folder for step, folder in found.items() if newest is not None and step <= newest}
    return dict(sorted(found.items()))


def registrable(rules: Checkpoints | None, folder: Path) -> dict[int, Path]:
    """`folder` is an experiment, its folder of checkpoints, or one checkpoint. Without rules, it is one checkpoint."""
    if rules is None:
        return {0: folder}
    if _is_whole(rules, folder):
        return _alone(rules, folder)
    if found := finished(rules, folder) or finished(rules.model_copy(update={"folder": "."}), folder):
        return found
    # An upload or a zip turns the link into a folder, and that is often all that people keep.
    newest = [parent / rules.newest for parent in _parents(rules, folder)] if rules.newest else []
    return next((_alone(rules, each) for each in newest if _is_whole(rules, each)), {})


def skipped(rules: Checkpoints, folder: Path, found: dict[int, Path]) -> list[str]:
    """Says why each folder that is named like a step, unless it is empty, is not among those `found`."""
    if folder in found.values():
        return []
    steps = sorted(each for parent in _parents(rules, folder) for each in _steps_in(rules, parent))
    unfinished = f"is later than the step that the link '{rules.newest}' names, so it may be unfinished."
    return [
        _incomplete(rules, each) or f"{each} {unfinished} To take it anyway, give its own folder."
        for step, each in steps
        if step not in found and (each.is_symlink() or any(each.glob("*")))
    ]


def why_none(rules: Checkpoints, folder: Path) -> str:
    """For a folder in which nothing is registrable."""
    for place, inner, _ in islice(os.walk(folder), _MOST_SEARCHED_FOLDERS):
        inner[:] = sorted(set(inner) - set(contents.left_out(rules)))
        if problem := _unusable(rules, Path(place)):
            return problem
        if _is_whole(rules, Path(place)):
            return next(iter(skipped(rules, folder, {})), "") or (
                f"{folder} is no checkpoint, and has no steps where the recipe looks for them. "
                f"There is a checkpoint in {place}: give that folder, or its experiment's."
            )
    none = f"{folder} has no checkpoint with {' or '.join(rules.finished)} in it."
    return next(iter(skipped(rules, folder, {})), none)


def take_weights(rules: Checkpoints | None, source: Path, target: Path) -> None:
    """Copies the weights. A link would change beneath its results whenever the source is written in place."""
    before = _versions(rules, source)
    if source.is_file():
        target.mkdir(parents=True)
        shutil.copyfile(source, target / source.name)
    else:
        copy_files(source, target, contents.left_out(rules))
    if _versions(rules, source) != before:
        raise OSError("its files changed while they were copied. Wait until the trainer has saved it, then retry")


def _versions(rules: Checkpoints | None, source: Path) -> dict[Path, tuple[int, int]]:
    """Maps each file to its size and the time at which it was last written."""
    return {file: ((status := file.stat()).st_size, status.st_mtime_ns) for file in contents.files_of(rules, source)}


def _alone(rules: Checkpoints, folder: Path) -> dict[int, Path]:
    """Its step is in its name, in that of its link's target, or in that of the checkpoint whose model it is."""
    real = _real(folder)
    is_model = any(Path(mark).parent.name == real.name for mark in rules.finished)
    steps = (_step(rules, each) for each in (folder, real, real.parent if is_model else real))
    return {next(filter(None, steps), 0): folder}


def _incomplete(rules: Checkpoints, folder: Path) -> str | None:
    if _is_whole(rules, folder):
        return None
    return (
        contents.link_problem(folder) or _unusable(rules, folder) or f"{folder} has no {' or '.join(rules.finished)}."
    )


def _unusable(rules: Checkpoints, folder: Path) -> str | None:
    """Explains what stands in for the weights in a checkpoint that lacks them."""
    if _is_whole(rules, folder):
        return None
    if problem := contents.adapter_problem(rules, [name for name in rules.adapters if os.path.exists(folder / name)]):
        return f"{folder} {problem}"
    return next(filter(None, (contents.link_problem(folder / mark) for mark in rules.finished)), None)


def _parents(rules: Checkpoints, folder: Path) -> list[Path]:
    return list(dict.fromkeys([folder / rules.folder, folder]))


def _steps_in(rules: Checkpoints, parent: Path) -> list[tuple[int, Path]]:
    return [(step, folder) for folder in parent.glob("*") if (step := _step(rules, folder)) is not None]


def _step(rules: Checkpoints, folder: Path) -> int | None:
    match = rules.name.fullmatch(folder.name)
    return int(match["step"]) if match and match["step"].isdecimal() and int(match["step"]) < 2**31 else None


def _real(path: Path) -> Path:
    return Path(os.path.realpath(path))  # unlike Path.resolve, it survives a loop of links


def _is_whole(rules: Checkpoints, folder: Path) -> bool:
    return any(os.path.exists(folder / name) for name in rules.finished)
