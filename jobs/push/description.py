"""What a bundle says of its run. It holds no result: those are derived from the recordings when they arrive."""

import json
from typing import Annotated, Any, Literal, Self

from pydantic import AwareDatetime, ConfigDict, Field, model_validator

from jobs.catalog.failure_labels import LabelName
from jobs.catalog.labels import Labels
from jobs.catalog.provenance import Role
from jobs.params import Line, Params
from jobs.recipes.presets import Preset

FORMAT_VERSION = 1

Digest = Annotated[str, Field(pattern="^[0-9a-f]{64}$")]
_Short = Annotated[str, Field(max_length=300)]
_Count = Annotated[int, Field(ge=0, lt=2**31)]
_Picture = Annotated[str, Field(pattern="^data:image/jpeg;base64,[A-Za-z0-9+/=]*$")]


class _Plain(Params):
    model_config = ConfigDict(str_strip_whitespace=False)


class Definition(_Plain):
    """The columns of a benchmark that decide its episodes and their results."""

    name: Line
    simulator: Line
    config: dict[str, Any]
    tasks: list[Line]
    prompts: dict[Line, str]
    max_steps: int | None
    success_rule: Line
    metric: Line


class Policy(_Plain):
    name: Annotated[str, Field(min_length=1, max_length=300)]
    weights_hash: Digest | None = None  # see jobs.push.identity
    address: _Short = ""  # of a registered server


class Header(_Plain):
    """All that the dashboard needs in order to refuse a run before it is uploaded."""

    format_version: int = FORMAT_VERSION
    origin: Digest
    number: Annotated[int, Field(ge=1, lt=2**63)]
    finished_at: AwareDatetime
    kind: Line
    params: dict[str, Any]
    benchmark: Definition
    policy: Policy

    @model_validator(mode="after")
    def _every_database_can_store_it(self) -> Self:
        text = json.dumps(self.model_dump(), allow_nan=False, default=str)
        if "\\u0000" in text.replace("\\\\", ""):
            raise ValueError("It holds a NUL character")
        return self


class Check(_Plain):
    model_config = ConfigDict(extra="allow")

    name: _Short
    verdict: Literal["mismatch", "suspect", "unchecked", "ok"]
    detail: str
    live: _Picture | None = None
    training: _Picture | None = None


class Columns(_Plain):
    """The columns of a run that arrive as they are. Every other one is in NOT_CARRIED."""

    warnings: list[str]
    execution: dict[_Short, Any]
    fingerprint: dict[_Short, Any]
    privileged: bool
    repeatable: bool
    preflight: list[Check]
    waived: list[_Short]
    platforms: list[str]
    renderers: list[str]
    preset: Preset | Annotated[dict[str, Any], Field(max_length=0)]
    server_address: _Short
    server_metadata: Any
    connections: Annotated[int, Field(ge=1, lt=2**31)] | None


NOT_CARRIED = {
    # The dashboard derives these from the header and the recordings.
    *("kind", "variant", "title", "params", "status", "result", "progress", "benchmark", "split", "policy"),
    *("checkpoint", "needs", "inputs", "tags", "notes", "earlier_seconds", "perturb"),
    # These tell of its arrival. A run that kept its own times could displace the first results of a row.
    *("id", "owner", "reported_by", "created_at", "started_at", "finished_at", "succeeded_at", "announce_at"),
    # These belong to the queue or the records of its own home.
    *("error", "archived", "group", "stopped_by", "dispatch_after", "priority", "gpus", "needs_frames", "requires"),
    *("hosts", "serial", "backlog", "paced_from", "paced_since", "dataset", "superseded_by", "completes", "tunnel"),
    *("gpu_memory", "gpu_use", "gpu_megabytes", "gpu_basis", "gpu_key", "shares_model", "faults"),
}


class LogLine(_Plain):
    created_at: AwareDatetime
    text: str


class Device(_Plain):
    """A DeviceUse without `model_megabytes`, so that no other home's figure steers this one's scheduling."""

    worker: Annotated[str, Field(max_length=200)]
    gpu: Annotated[str, Field(max_length=100)]
    name: Annotated[str, Field(max_length=200)]
    renderer: str
    peak_megabytes: _Count | None
    readings: _Count
    utilisation_sum: Annotated[int, Field(ge=0, lt=2**40)]


class Code(_Plain):
    role: Role
    entry: dict[str, Any]


class Description(Header):
    title: Annotated[str, Field(max_length=400)]
    columns: Columns
    seconds: Annotated[float, Field(ge=0, le=1e9)]
    labels: Labels
    episode_labels: dict[int, Labels]  # by the episode's place in the bundle
    failure_labels: dict[int, LabelName] = Field(default_factory=dict)  # likewise
    log: list[LogLine]
    devices: list[Device]
    provenance: Annotated[list[Code], Field(max_length=1000)]

    @model_validator(mode="after")
    def _has_the_preset_that_it_names(self) -> Self:
        preset = self.columns.preset
        if self.params.get("preset") != (preset.name if isinstance(preset, Preset) else None):
            raise ValueError("Its preset is not the one that its parameters name")
        return self
