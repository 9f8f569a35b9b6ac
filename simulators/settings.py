"""Settings that several simulators' configs share."""

import json
import re
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field

Resolution = Annotated[int, Field(ge=16, le=1024, title="Resolution", description="Pixels per side.")]
Control = Annotated[
    Literal["native", "cartesian", "cartesian_delta", "joint_pos", "joint_vel"],
    Field(title="Actions", description="The simulator's own action space, or one of the canonical arm commands."),
]


def allowlisted(what: str) -> dict[str, Any]:
    """A `json_schema_extra` that has the allowlist check a field as a `path`, `address`, `module` or `code`."""
    return {"x-reaches": what}


def matching(pattern: str, expected: str) -> AfterValidator:
    """Refuses in words, where `Field(pattern=…)` would show the pattern."""

    def check(text: str) -> str:
        if not re.fullmatch(pattern, text):
            raise ValueError(f"This must be {expected}")
        return text

    return AfterValidator(check)


def _json_map(text: str) -> str:
    try:
        parsed = json.loads(text)
    except ValueError as error:
        raise ValueError(f"This is not JSON: {error}") from error
    if not isinstance(parsed, dict):
        raise ValueError('This must be a JSON map, such as {"name": 1}')
    return text


JsonMap = Annotated[str, Field(max_length=10_000), AfterValidator(_json_map)]
