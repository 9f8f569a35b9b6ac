"""A recipe's parameters as pydantic fields, so that form, API and command check them like any others."""

from collections.abc import Mapping
from functools import partial
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field, create_model

from jobs.params import NOT_A_FLAG, Model, PathText, field
from jobs.recipes.schema import Parameter, Recipe


def params_model(base: type[Model], recipe: Recipe, parameters: Mapping[str, Parameter], **more: Any) -> type[Model]:
    """A model with the fields of `base`, then the recipe's parameters, then `more`, each as (type, field)."""
    own = {name: _field(name, each) for name, each in parameters.items()}
    fields: dict[str, Any] = {"recipe": (Literal[recipe.name], field(title="Recipe")), **own, **more}
    return create_model(base.__name__, __base__=base, **fields)


def own_values(parameters: Mapping[str, Parameter], params: Mapping[str, Any]) -> dict[str, Any]:
    """The values of the recipe's own parameters. One that was added after the launch takes its default."""
    return {name: params.get(name, each.default) for name, each in parameters.items()}


def _field(name: str, parameter: Parameter) -> tuple[Any, Any]:
    default = bool(parameter.default) if parameter.type == "flag" else parameter.default
    annotation = _type(parameter)
    return (
        annotation if parameter.required or default is not None else annotation | None,
        field(
            ... if parameter.required else default,
            title=parameter.title or name.replace("_", " ").capitalize(),
            description=parameter.description,
            advanced=parameter.advanced,
            # A pattern is the administrator's own limit. Free text could name anything to load.
            allowlist="" if parameter.pattern else {"text": "model", "words": "code"}.get(parameter.type, ""),
            validate_default=True,
        ),
    )


def _type(parameter: Parameter) -> Any:
    if parameter.type in ("integer", "number"):
        number: Any = int if parameter.type == "integer" else float
        low, high = (None if bound is None else number(bound) for bound in (parameter.minimum, parameter.maximum))
        return Annotated[number, Field(ge=low, le=high), NOT_A_FLAG]
    if parameter.type == "choice":
        return Literal[parameter.choices]
    return bool if parameter.type == "flag" else Annotated[PathText, AfterValidator(partial(_one_argument, parameter))]


def _one_argument(parameter: Parameter, text: str) -> str:
    for word in text.split() if parameter.type == "words" else [text]:
        if word.startswith("-"):
            raise ValueError(f"'{word[:50]}' begins with a dash, and would be read as an option")
        if parameter.pattern and not parameter.pattern.fullmatch(word):
            raise ValueError(f"'{word[:50]}' does not match {parameter.pattern.pattern}")
    return text
