"""What an observation and an action hold. Simulators, recordings and checkpoints all carry these."""

from typing import Annotated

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
