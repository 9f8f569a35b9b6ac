"""A checkpoint is a self-contained folder: checkpoint.json, and the back end's weights beside it."""

import pkgutil
from pathlib import Path
from typing import Any, Self, TypeVar

from pydantic import BaseModel, PositiveInt, ValidationError, model_validator

from episodes.registry import UnknownName
from policies.base import Model
from policies.registry import backends
from policies.transforms import Transforms
from rollyard.devices import set_repeatable_environment
from rollyard.lfs import pointer_within
from rollyard.specs import Specs, read_versioned

FORMAT_VERSION = 1
INFO_FILE = "checkpoint.json"

Info = TypeVar("Info", bound=BaseModel)


class CheckpointError(ValueError):
    """A checkpoint that is missing, damaged, inconsistent or from a newer Rollyard."""


class CheckpointInfo(BaseModel):
    format_version: int = FORMAT_VERSION
    backend: str
    config: dict[str, Any]
    specs: Specs
    transforms: Transforms
    horizon: PositiveInt
    execute: PositiveInt
    step: int
    samples_seen: int = 0  # the loader's position: with the run's seed, all that it needs to resume
    parameters: int
    metrics: dict[str, float] = {}
    lineage: dict[str, Any] = {}

    @model_validator(mode="after")
    def _statistics_fit_the_specs(self) -> Self:
        for what in ("state", "action"):
            have, need = len(getattr(self.transforms, what).q01), getattr(self.specs, what).size
            if have != need:
                raise ValueError(f"the {what} statistics have {have} values, but the {what} has {need}")
        return self


def write_info(folder: Path, info: BaseModel) -> None:
    (folder / INFO_FILE).write_text(info.model_dump_json(indent=1), encoding="utf-8")


def read_info(folder: Path) -> CheckpointInfo:
    return read_as(CheckpointInfo, folder)


def read_as(model: type[Info], folder: Path) -> Info:
    if pointer := pointer_within(folder):
        raise CheckpointError(pointer)
    path = folder / INFO_FILE
    fields = read_versioned(path, FORMAT_VERSION, CheckpointError)
    try:
        return model.model_validate(fields)
    except ValidationError as error:
        causes = "; ".join(f"{'.'.join(map(str, item['loc']))} {item['msg']}".strip() for item in error.errors())
        raise CheckpointError(f"{path} is damaged: {causes}") from error


def load_model(folder: Path) -> Model:
    info = read_info(folder)
    set_repeatable_environment()  # before the back end is imported, since a plug-in may compute at once
    try:
        loader = pkgutil.resolve_name(backends.get(info.backend).loader)
    except (UnknownName, ImportError) as error:
        problem = f"The checkpoint needs the back end '{info.backend}', which does not load: {error}"
        raise CheckpointError(problem) from error
    return loader(folder, info)
