"""Settings that several simulators' configs share."""

import json
from typing import Annotated, Literal

from pydantic import AfterValidator, Field

Resolution = Annotated[int, Field(ge=16, le=1024, title="Resolution", description="Pixels per side.")]
Control = Annotated[
    Literal["native", "cartesian", "cartesian_delta", "joint_pos", "joint_vel"],
    Field(title="Actions", description="The simulator's own action space, or one of the canonical arm commands."),
]


def _json_map(text: str) -> str:
    if not isinstance(json.loads(text), dict):
        raise ValueError('This must be a JSON map, such as {"name": 1}')
    return text


JsonMap = Annotated[str, Field(max_length=10_000), AfterValidator(_json_map)]
