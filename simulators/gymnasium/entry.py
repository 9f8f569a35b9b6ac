"""Any Gymnasium environment, as the registry sees it."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field

from rollyard.specs import Frozen
from simulators.registry import SimulatorEntry, Suite
from simulators.settings import JsonMap, allowlisted, matching


class GymnasiumConfig(Frozen):
    env_id: Annotated[str, matching(r"([\w.]+:)?[\w./-]{1,100}", "an id such as Pendulum-v1")] = Field(
        title="Environment id",
        description="Such as Pendulum-v1, or package:Name-v0.",
        json_schema_extra=allowlisted("module"),
    )
    success: Literal["return", "terminated", "info", "none"] = Field(
        "return",
        title="Success means",
        description="The final return reaches the threshold; the episode terminates; or its info says is_success. "
        "None suits a benchmark that is ranked by return.",
    )
    threshold: float | None = Field(None, title="Return threshold", description="Leave empty for the registered one.")
    options: JsonMap = Field(
        "{}", title="Options", description="JSON arguments of gymnasium.make.", json_schema_extra=allowlisted("code")
    )


ENTRY = SimulatorEntry(
    title="Gymnasium",
    adapter="simulators.gymnasium.adapter:Gymnasium",
    config=GymnasiumConfig,
    tasks={},
    suites={"CartPole-v1": Suite(("CartPole-v1",), "Keep the pole upright.", config={"env_id": "CartPole-v1"})},
    description="Any environment, by its id. Classic control and MuJoCo come with it.",
    pins=Path(__file__).with_name("pins.txt"),
    tasks_of=lambda config: [config.env_id.rpartition(":")[2].replace("/", "-")],
    return_defaults=lambda given: {"success": "none"} if given.get("threshold") is None else {},  # few register one
)
