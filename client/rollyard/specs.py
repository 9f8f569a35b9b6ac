"""What an observation and an action hold. Simulators, recordings and checkpoints all carry these."""

import json
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, PositiveInt

MAX_STEPS = 100_000  # of one episode
# Camera and stream names become file names.
StreamName = Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9_.-]{0,99}$")]


class Frozen(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class CameraSpec(Frozen):
    """Frames are uint8 RGB of shape (height, width, 3), top row first."""

    name: StreamName
    height: PositiveInt
    width: PositiveInt


class VectorSpec(Frozen):
    """A float32 vector with one name per dimension, and bounds where they are known."""

    names: tuple[str, ...]
    low: tuple[float, ...] | None = None
    high: tuple[float, ...] | None = None

    @property
    def size(self) -> int:
        return len(self.names)


class Specs(Frozen):
    cameras: tuple[CameraSpec, ...]
    state: VectorSpec
    action: VectorSpec
    control_dt: float = Field(gt=0)  # simulated seconds per step

    @property
    def camera_names(self) -> tuple[str, ...]:
        return tuple(camera.name for camera in self.cameras)


def read_versioned(path: Path, newest: int, error_type: type[Exception]) -> dict[str, Any]:
    """The JSON of an episode or a checkpoint, unless a newer Rollyard wrote it."""
    try:
        fields = json.loads(path.read_bytes())
        if (version := fields["format_version"]) <= newest:
            return fields
    except FileNotFoundError as error:
        raise error_type(f"Cannot read {path}: it is missing.") from error
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise error_type(f"Cannot read {path}: {error!r}") from error
    raise error_type(f"{path} has format version {version}, and this Rollyard reads up to {newest}. Upgrade Rollyard.")
