"""What an administrator can say in a recipe. docs/recipes.md explains each field."""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import Field, PositiveFloat, PositiveInt, StrictBool, field_validator, model_validator

from policies.serving.clients import ProtocolName
from rollyard.specs import Frozen

PLACEHOLDER = re.compile(r"\{([a-z_][a-z0-9_]*)\}")

TRAINING_VALUES = {
    *("work", "dataset", "job", "latest", "gpus"),
    *("rank", "hosts", "coordinator_host", "coordinator_port"),
}
SERVING_VALUES = {"checkpoint", "job", "port"}
EVALUATING_VALUES = {"task", "instance", "host", "port", "output"}
# The fields that Rollyard itself puts on a recipe's forms.
_FORM_FIELDS = {
    *("recipe", "name", "path", "layout", "cameras", "validate_on", "validation_episodes", "results", "label"),
    *("policy", "tasks", "instances", "prompt", "frame_stride", "timeout", "protocol", "connections", "rematch"),
    *("mode", "execute", "ensemble", "chunk_length", "growth", "guidance", "residual_scale", "delta_clip"),
    *("perceive_every", "wrong_name", "omit_features", "record_reference", "feature_servers", "vlm"),
    *("priority", "gpus", "gpu_memory", "check_against", "ignore_mismatch"),
}

_LOADER_SHIM = "rollyard.shims.loader_serve"

Identifier = Annotated[str, Field(pattern=r"^[a-z][a-z0-9_]*$")]


class Parameter(Frozen):
    type: Literal["integer", "number", "text", "words", "flag", "choice"]
    title: str = ""
    description: str = ""
    default: bool | int | float | str | None = None
    required: bool = False
    minimum: float | None = None
    maximum: float | None = None
    choices: tuple[str, ...] = ()
    pattern: re.Pattern[str] | None = None  # a text, or each word, must match it in full
    advanced: bool = False
    serving: bool = False  # the server needs it, so registering a folder asks for it too

    @model_validator(mode="after")
    def _choices_fit_the_type(self) -> Self:
        if bool(self.choices) != (self.type == "choice"):
            raise ValueError("a choice, and only a choice, has `choices`")
        return self


class Conditional(Frozen):
    then: tuple[str, ...]
    when: str | None = None  # a parameter that must be set, or true
    unless: str | None = None


Argument = str | tuple[str, ...] | Conditional
Command = Annotated[tuple[Argument, ...], Field(min_length=1)]


class Export(Frozen):
    format: Literal["lerobot", "rlds", "hdf5"]
    version: str | None = None
    layout: str | None = None
    image_size: PositiveInt | Annotated[str, Field(pattern=f"^{PLACEHOLDER.pattern}$")] | None = None  # or a parameter
    at: str = "data/rollyard/dataset"  # below {work}


class Training(Frozen):
    command: Command
    resume: Command | None = None  # replaces `command` once there is a finished checkpoint
    prepare: tuple[Command, ...] = ()
    dataset: Export | None = None
    output: str  # the experiment folder, below {work}
    metrics: re.Pattern[str] | None = None
    applies_mapping: bool = False  # the trainer reads the observation mapping from {job}, so it can be chosen
    cameras_in_order: bool = False  # it reads every camera of the export, as the mapping's keys in their order
    environment: dict[str, str] = {}
    cluster: dict[str, str] | None = None  # more environment, for hosts above 1; without it there is one host
    one_gpu_per_host: bool = False  # unless the run sets `gpus`; otherwise, several hosts each take all of their GPUs

    @model_validator(mode="after")
    def _metrics_have_a_step(self) -> Self:
        if self.metrics and "step" not in self.metrics.groupindex:
            raise ValueError("metrics needs a group (?P<step>…)")
        return self


class Need(Frozen):
    """A file without which the server cannot load a checkpoint."""

    file: str  # in any folder of the checkpoint; `*` is a wildcard
    names: str = ""  # in a JSON file, a key whose values are further files that must lie beside it
    advice: str = ""


class Checkpoints(Frozen):
    folder: str = "."  # below the experiment folder
    name: re.Pattern[str] = re.compile(r"(?P<step>[0-9]+)")
    finished: Annotated[tuple[str, ...], Field(min_length=1)]  # a whole checkpoint has one of these
    newest: str | None = None  # a link that the trainer moves to each checkpoint once it is whole
    leave_out: tuple[str, ...] = ()  # what serving does not need
    needs: tuple[Need, ...] = ()
    adapters: tuple[str, ...] = ()  # in place of `finished`, one of these marks an adapter that cannot be served
    statistics: Literal["openpi", "lerobot"] | None = None

    @model_validator(mode="after")
    def _names_have_a_step(self) -> Self:
        if "step" not in self.name.groupindex:
            raise ValueError("name needs a group (?P<step>…)")
        return self

    @property
    def may_be_files(self) -> bool:
        """Whether a checkpoint is whatever has a step's name, which may be a single file."""
        return "." in self.finished


class Serving(Frozen):
    command: Command
    protocol: ProtocolName = "openpi"
    startup_seconds: PositiveFloat = 900
    connections: PositiveInt | None = None  # episodes at once, for a server that keeps no state between requests
    varying_metadata: tuple[str, ...] = ()  # keys that change while the model stays, such as a session id


class Evaluating(Frozen):
    """An evaluator that speaks BEHAVIOR's protocol and writes BEHAVIOR's result files."""

    command: Command
    prompts: str | None = None  # a JSON file: task → its prompt, or → a map with the prompt under "task"
    silence_seconds: PositiveFloat = 3600  # without a request; loading a scene takes many minutes
    needs_rt_cores: bool = False  # it renders by ray tracing, as Isaac Sim does


class Recipe(Frozen):
    name: Annotated[str, Field(pattern=r"^[a-z0-9][a-z0-9_-]{0,39}$")]
    title: str
    description: str = ""
    caveat: str = ""  # what has not been run for real
    python: str
    directory: str | None = None
    policy: str | None = None  # "module:loader", which makes a policy of a checkpoint's path
    member_uploads: StrictBool = False  # whether it may load what members have uploaded
    environment: dict[str, str] = {}
    pass_environment: tuple[str, ...] = ()  # more of the worker's variables to pass on; `*` is a wildcard
    mapping: str = "rollyard"
    parameters: dict[Identifier, Parameter] = {}
    train: Training | None = None
    checkpoints: Checkpoints | None = None
    serve: Serving | None = None
    evaluate: Evaluating | None = None

    @model_validator(mode="before")
    @classmethod
    def _a_loader_is_served_by_the_shim(cls, fields: dict[str, Any]) -> dict[str, Any]:
        if "policy" not in fields or not isinstance(serve := fields.get("serve", {}), dict):
            return fields
        if given := serve.keys() - {"startup_seconds"}:
            raise ValueError(f"Rollyard serves a `policy` itself, so leave out either that or serve.{min(given)}")
        command = ("-m", _LOADER_SHIM, str(fields["policy"]), "{checkpoint}", "--port={port}")
        return fields | {"serve": serve | {"command": command}}

    @field_validator("policy")
    @classmethod
    def _names_a_loader(cls, text: str) -> str:
        module, _, loader = text.partition(":")
        if module.endswith(".py") or not all(part.isidentifier() for part in (*module.split("."), *loader.split("."))):
            raise ValueError(f"write module:loader, such as policies.gru:load for policies/gru.py, not '{text[:100]}'")
        return text

    @model_validator(mode="after")
    def _hangs_together(self) -> Self:
        if not (self.serve or self.evaluate):
            raise ValueError('a recipe needs policy = "module:loader", or a [serve] or an [evaluate] section')
        needs_rules = bool(self.train or (self.serve and not self.policy))  # a loader takes any file or folder
        if (needs_rules and not self.checkpoints) or (self.checkpoints and not self.serve):
            raise ValueError("[serve] and [checkpoints] go together, and [train] needs both")
        if self.policy and self.serving_parameters:
            raise ValueError("a loader gets only the checkpoint's path, so no parameter can be for `serving`")
        taken = {*TRAINING_VALUES, *SERVING_VALUES, *EVALUATING_VALUES, *_FORM_FIELDS}
        if clash := taken.intersection(self.parameters):
            raise ValueError(f"Rollyard itself uses the name {min(clash)}, so no parameter can have it")
        if train := self.train:
            settings = (*train.environment.values(), *(train.cluster or {}).values(), train.output)
            commands = [train.command, train.resume or (), *train.prepare, settings]
            _check_names("train", commands, {*self.parameters, *TRAINING_VALUES})
            if train.dataset:
                _check_names("train.dataset", [[str(train.dataset.image_size)]], set(self.parameters))
        if self.serve:
            _check_names("serve", [self.serve.command], {*self.serving_parameters, *SERVING_VALUES})
        if self.evaluate:
            _check_names("evaluate", [self.evaluate.command], {*self.parameters, *EVALUATING_VALUES})
        return self

    @property
    def summary(self) -> str:
        return f"{self.description} {self.caveat}"

    @property
    def serving_parameters(self) -> dict[str, Parameter]:
        return {name: each for name, each in self.parameters.items() if each.serving}

    @property
    def lacking_from_uploads(self) -> list[str]:
        """What its server must be told of each model. `register` asks for these, and an upload has none."""
        needed = [name for name, each in self.serving_parameters.items() if each.required]
        return ["layout", *needed] if self.train and self.train.applies_mapping else needed


def _check_names(section: str, commands: Iterable[Sequence[Argument]], known: set[str]) -> None:
    for command in commands:
        if unknown := {name for argument in command for name in _names_in(argument)} - known:
            raise ValueError(f"[{section}] uses {{{min(unknown)}}}, and knows only {', '.join(sorted(known))}")


def _names_in(argument: Argument) -> Iterator[str]:
    if isinstance(argument, Conditional):
        yield from filter(None, (argument.when, argument.unless))
        argument = argument.then
    yield from PLACEHOLDER.findall(argument if isinstance(argument, str) else " ".join(argument))
