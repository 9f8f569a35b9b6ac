"""`amend`: corrects a dataset's rate and prompts, in a new version."""

import json
from collections.abc import Collection
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field, StringConstraints

from jobs.catalog import outputs
from jobs.catalog.prompts import prompts_in
from jobs.errors import BadParameters, blaming
from jobs.kind import Plan, RunKind
from jobs.models import Dataset, Output, Run
from jobs.params import NAME_IS_OPTIONAL, Line, NewName, Params, Rate, field
from rollyard.recording import RecordingError
from rollyard.specs import Specs

_CHECKED_AT_LAUNCH = 200  # episodes. A launch holds a lock, so a larger dataset's prompts are checked by the run


def _from_json(value: Any) -> Any:
    """A command line gives the map as text."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError) as error:
        raise ValueError('Write a JSON map, such as {"old prompt": "new prompt"}') from error


def _storable(text: str) -> str:
    if "\0" in text:
        raise ValueError("A prompt cannot hold NUL. Leave it out of an old one too")
    return text


_Old = Annotated[str, StringConstraints(strip_whitespace=False), AfterValidator(_storable)]
_New = Annotated[str, Field(min_length=1, max_length=10_000), AfterValidator(_storable)]


class AmendParams(Params):
    dataset: Line = field(title="Dataset", choices="dataset")
    name: NewName | None = field(None, title="New dataset's name", description=NAME_IS_OPTIONAL)
    rate: Rate | None = field(
        None, title="Rate", description="The true number of steps per second. Nothing is resampled."
    )
    prompts: Annotated[dict[_Old, _New], BeforeValidator(_from_json)] = field(
        {}, title="Prompts", description='Each old prompt and its new text. "" is the empty prompt.'
    )

    @property
    def new_prompts(self) -> dict[str, str]:
        return {old: new for old, new in self.prompts.items() if old != new}

    def control_dt(self, specs: Specs) -> float:
        return specs.control_dt if self.rate is None else 1 / self.rate


def check(params: AmendParams, specs: Specs, known: Collection[str] | None) -> None:
    """`known` are all the dataset's prompts, if they have been read."""
    if known is not None and (unknown := [old for old in params.prompts if old not in known]):
        listed = ", ".join(f"“{prompt[:200]}”" for prompt in list(known)[:5]) + (", …" if len(known) > 5 else "")
        raise BadParameters({"prompts": f"{params.dataset} has no prompt “{unknown[0][:200]}”. It has {listed}."})
    if not params.new_prompts and params.control_dt(specs) == specs.control_dt:
        raise BadParameters({"rate": "Give another rate or a new prompt. As it is, nothing changes."})


class Amend(RunKind[AmendParams]):
    title = "Correct a dataset"
    description = "Make a version of a dataset with another rate or other prompts."
    params = AmendParams
    executor = "jobs.kinds.amend.executor:AmendExecutor"
    gpu_use = "none"
    in_menu, makes_dataset = False, True

    def plan(self, params: AmendParams) -> Plan:
        output = outputs.find_dataset(params.dataset)
        dataset = Dataset.objects.filter(name=params.dataset).first()
        if dataset is not None:  # one that is still being made is checked when the run starts
            quick = params.prompts and dataset.episode_count <= _CHECKED_AT_LAUNCH
            with blaming("dataset", RecordingError):
                check(params, dataset.typed_specs, prompts_in(dataset.ordered_episodes()) if quick else None)
        name = params.name or outputs.unused_name(Output.DATASET, f"{params.dataset[:80]}-corrected")
        return Plan(
            title=f"Correct {params.dataset} as {name}",
            params=params.model_copy(update={"name": name}),
            items={"amend": {}},
            needs=[output],
            makes=[(Output.DATASET, name)],
            fields={"dataset": dataset},
        )

    def page_context(self, run: Run) -> dict[str, Any]:
        return {"new_prompts": list(run.params["prompts"].items()), "shown_elsewhere": ["prompts"]}
