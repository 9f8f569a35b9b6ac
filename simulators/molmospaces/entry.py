"""MolmoSpaces as the registry sees it. Imports no physics."""

from pathlib import Path
from typing import Literal

from pydantic import Field, ValidationInfo, field_validator

from rollyard.specs import Frozen
from simulators.molmospaces import benchmark
from simulators.registry import SimulatorEntry
from simulators.settings import allowlisted


class MolmoConfig(Frozen):
    folder: str = Field(
        title="Benchmark folder",
        description="Its full path, the same on the server and the workers.",
        json_schema_extra=allowlisted("path"),
    )
    episodes: str = Field("", title="Episodes", description="Such as 0-49, 60. Leave empty for all.")
    exterior: Literal[
        "first_found", "droid_shoulder_light_randomization", "randomized_zed2_analogue_1", "exo_camera_1"
    ] = Field("first_found", title="Exterior camera")
    wrist: Literal["first_found", "wrist_camera_zed_mini", "wrist_camera"] = Field("first_found", title="Wrist camera")

    @field_validator("folder")
    @classmethod
    def _readable(cls, folder: str) -> str:
        path = Path(folder).expanduser().absolute()
        benchmark.horizon(benchmark.read_episodes(path))
        return str(path)

    @field_validator("episodes")
    @classmethod
    def _within(cls, text: str, info: ValidationInfo) -> str:
        if "folder" in info.data:
            _selection(info.data["folder"], text)
        return text


def _selection(folder: str, text: str) -> list[int]:
    return benchmark.selected(text, len(benchmark.read_episodes(Path(folder))))


ENTRY = SimulatorEntry(
    title="MolmoSpaces",
    adapter="simulators.molmospaces.adapter:MolmoSpaces",
    config=MolmoConfig,
    tasks={},
    description="Benchmarks for a DROID Franka in furnished houses.",
    caveat="No scene has been run yet.",
    pins=Path(__file__).with_name("pins.txt"),
    assets="simulators.molmospaces.assets",
    layout="droid",
    tasks_of=lambda config: [benchmark.TASK],
    scenes_of=lambda config: len(_selection(config.folder, config.episodes)),
)
