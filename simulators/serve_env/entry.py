"""An environment that a member serves with `rollyard.serve_env`, as the registry sees it."""

from typing import Annotated

from pydantic import Field

from rollyard.specs import Frozen, StreamName
from simulators.registry import SimulatorEntry


class ServedConfig(Frozen):
    """What its process said when it last began to serve. The fingerprint holds all that changes results."""

    code_version: Annotated[str, Field(pattern=r"^[^\x00]{0,1000}$")] = ""  # its fingerprint's simulator_version
    cameras: Annotated[list[StreamName], Field(max_length=100)] | None = None
    expert: bool = False
    repeatable: bool = True  # a seed and the actions decide an episode
    expert_repeatable: bool = True
    expert_code: Annotated[str, Field(pattern=r"^[0-9a-f]{0,64}$")] = ""  # the code version of its expert
    first_expert_code: str = ""  # of the first expert that it was served with. The dashboard sets it


ENTRY = SimulatorEntry(
    title="Your own environment",
    adapter="",
    config=ServedConfig,
    tasks={},
    description="Any Gymnasium environment, which stays in your own process and connects to this dashboard.",
    renders=False,
    runs_elsewhere=True,
    tunnelled=True,
    cameras_of=lambda config: config.get("cameras"),
)
