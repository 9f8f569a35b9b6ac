"""Field types for run parameters. The form, the API and the command all validate through these."""

import unicodedata
from collections.abc import Mapping
from typing import Annotated, Any, TypeVar
from urllib.parse import urlsplit

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from jobs.errors import BadParameters
from rollyard.specs import MAX_STEPS

EXPERT, ZERO = "expert", "zero"
STEP_MARK = "@"  # as in my-policy@1000
NAME_IS_OPTIONAL = "Leave empty to have one chosen."

Model = TypeVar("Model", bound=BaseModel)


class Params(BaseModel):
    # Every process imports all kinds and uses few, so their validators are built at first use.
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, str_strip_whitespace=True, defer_build=True)


def _not_a_flag(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("Input should be a number, not true or false")
    return value


def _printable(text: str) -> str:
    if any(unicodedata.category(character) in ("Cc", "Cs") for character in text):
        raise ValueError("Control characters and line breaks are not allowed")
    return text


def _one_line(text: str) -> str:
    return unicodedata.normalize("NFC", _printable(text))


def is_url(policy: str) -> bool:
    return "://" in policy


def _free_to_use(name: str) -> str:
    if name in (EXPERT, ZERO) or is_url(name) or STEP_MARK in name:
        raise ValueError(f"A name cannot be '{EXPERT}' or '{ZERO}', or contain '://' or '{STEP_MARK}'")
    return name


def _policy_or_address(policy: str) -> str:
    if is_url(policy):
        parts = urlsplit(policy)
        if parts.scheme not in ("ws", "wss") or not parts.hostname or parts.port == 0:
            raise ValueError("A policy server's address looks like ws://host:8000")
        try:
            parts.hostname.encode("idna")
        except UnicodeError as error:
            raise ValueError(f"'{parts.hostname}' is not a valid host name") from error
        if parts.username or parts.password:
            raise ValueError("Leave credentials out of the address: every member can read it")
    return policy


def addresses_in(text: str | None) -> list[str]:
    return list(dict.fromkeys(each.rstrip("/") for each in _printable(text or "").replace(",", " ").split()))


def _listed(value: Any) -> Any:
    """A command line gives a list as 1,2,3."""
    return value.split(",") if isinstance(value, str) else [value] if isinstance(value, int) else value


def _weighted(value: Any) -> Any:
    """A command line gives weights as a:2,b:0.5, and a form as pairs. A name alone has the weight 1."""
    if isinstance(value, str):
        value = [part.rsplit(":", 1) if ":" in part else [part, ""] for part in value.split(",")]
    if not isinstance(value, list) or not all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in value):
        return value
    weights = {str(name).strip(): 1 if weight == "" else weight for name, weight in value}
    if len(weights) < len(value):
        raise ValueError("A name is given twice")
    return weights


def _comma_separated(value: Any) -> Any:
    return ",".join(map(str, value)) if isinstance(value, list) else str(value) if type(value) is int else value


def numbers_in(text: str) -> list[int]:
    """'0-2,7' is 0, 1, 2 and 7."""
    numbers: list[int] = []
    for part in text.replace(",", " ").split():
        first, dash, last = part.partition("-")
        last = last if dash else first
        if not (first.isdecimal() and last.isdecimal() and int(first) <= int(last) < 1000):
            raise ValueError(f"'{part[:20]}' is no number below 1000, and no range such as 0-9")
        numbers += range(int(first), int(last) + 1)
    if not numbers:
        raise ValueError("Give at least one number")
    return list(dict.fromkeys(numbers))


NOT_A_FLAG = BeforeValidator(_not_a_flag)
Line = Annotated[str, Field(min_length=1, max_length=200), AfterValidator(_one_line)]
Prompt = Annotated[str, Field(min_length=1, max_length=1000), AfterValidator(_printable)]
Listed = Annotated[str, Field(max_length=20_000), BeforeValidator(_comma_separated)]  # text, also if given as a list
PathText = Annotated[str, Field(min_length=1, max_length=4096), AfterValidator(_printable)]
NewName = Annotated[str, Field(min_length=1, max_length=100), AfterValidator(_one_line), AfterValidator(_free_to_use)]
PolicyName = Annotated[Line, AfterValidator(_policy_or_address)]
Seed = Annotated[int, Field(ge=0, lt=2**31), NOT_A_FLAG]
EpisodeCount = Annotated[int, Field(ge=1, le=10_000), NOT_A_FLAG]
StepLimit = Annotated[int, Field(ge=1, le=MAX_STEPS), NOT_A_FLAG]
ChunkSteps = Annotated[int, Field(ge=1, le=1_000), NOT_A_FLAG]
BatchSize = Annotated[int, Field(ge=1, le=8192), NOT_A_FLAG]
Rate = Annotated[float, Field(ge=0.1, le=1000), NOT_A_FLAG]  # steps per second
LearningRate = Annotated[float, Field(gt=0, le=1), NOT_A_FLAG]
NumberRanges = Annotated[Listed, AfterValidator(lambda text: numbers_in(text) and text)]  # such as 0-2,7

IdList = Annotated[
    list[Annotated[int, Field(ge=1, lt=2**63), NOT_A_FLAG]],
    Field(min_length=1),
    BeforeValidator(_listed),
    AfterValidator(lambda ids: list(dict.fromkeys(ids))),
]
Names = Annotated[
    list[Annotated[str, Field(min_length=1, max_length=500), AfterValidator(_printable)]],
    Field(max_length=200),
    BeforeValidator(lambda value: _listed(value) if value != "" else []),
    AfterValidator(lambda names: list(dict.fromkeys(names))),
]
LEAST_WEIGHT = 0.001
Weights = Annotated[
    dict[Line, Annotated[float, Field(ge=LEAST_WEIGHT, le=1000), NOT_A_FLAG]],
    Field(max_length=100),
    BeforeValidator(_weighted),
]


def field(
    default: Any = ...,
    *,
    title: str,
    description: str = "",
    choices: str = "",
    advanced: bool = False,
    allowlist: str = "",
    **bounds: Any,
) -> Any:
    """`choices` names the records that a form suggests, and `advanced` folds the field away.

    `allowlist` says what the value makes Rollyard open, such as a "path", so that jobs.launch.allowlist checks it.
    """
    if not allowlist and choices in ("policy", "checkpoint"):
        allowlist = "address"
    hints = {"x-choices": choices, "x-advanced": advanced, "x-reaches": allowlist}
    extra: dict[str, Any] = {name: hint for name, hint in hints.items() if hint}
    return Field(default, title=title, description=description, json_schema_extra=extra, **bounds)


RunSeed = Annotated[Seed, field(title="Seed", advanced=True)]


def validate(model: type[Model], values: Mapping[str, Any]) -> Model:
    try:
        return model.model_validate(values)
    except ValidationError as error:
        errors = {}
        for item in error.errors():
            name = str(item["loc"][0]) if item["loc"] else "params"
            if name in errors:  # of a field with alternatives, the first says most
                continue
            if item["type"] == "extra_forbidden":
                errors[name] = f"Unknown parameter. Known: {', '.join(model.model_fields)}."
            elif item["type"] == "missing":
                errors[name] = "This is required."
            elif item["type"] in ("int_parsing", "int_from_float", "int_type", "finite_number"):
                kind = "finite" if item["type"] == "finite_number" else "whole"
                errors[name] = f"Input should be a {kind} number."
            else:
                errors[name] = item["msg"].removeprefix("Value error, ") + "."
        raise BadParameters(errors) from error
