"""`logged`: a training that runs in a member's own process, and reports through the client. No worker has a part."""

import re
from collections.abc import Mapping, Sequence
from typing import Annotated, Any

from pydantic import AfterValidator, Field

from jobs.catalog import provenance
from jobs.errors import BadParameters
from jobs.kind import Curve, RunKind
from jobs.kinds.common.training import checkpoints_context
from jobs.models import Run
from jobs.params import NOT_A_FLAG, Line, NewName, Params, field
from rollyard.errors import RollyardError
from rollyard.training.config import flattened, plain_config
from rollyard.training.protocol import MAX_STEP

_MAX_NAME = 80  # which leaves room for the run's number
_GAPS_NAMED = 5
_SEED = re.compile(r"(^|[._-])seed$", re.IGNORECASE)
_ITS_OWN_SCRIPT = "A logged training runs in its owner's own script, which Rollyard cannot start."


def _short(name: str) -> str:
    if len(name) > _MAX_NAME:
        raise ValueError(f"A name has at most {_MAX_NAME} characters")
    return name


def _plain(config: dict[str, Any]) -> dict[str, Any]:
    try:
        return plain_config(config)
    except RollyardError as error:
        raise ValueError(str(error).rstrip(".")) from error


class LoggedParams(Params):
    name: NewName = field("training", title="Name")
    config: dict[str, Any] = field({}, title="The script's own settings")
    dataset: Line | None = field(None, title="The dataset that it trains on")
    steps: Annotated[int, Field(ge=1, le=MAX_STEP), NOT_A_FLAG] | None = field(None, title="Planned steps")


class GivenParams(LoggedParams):
    """As a client sends them."""

    name: Annotated[NewName, AfterValidator(_short)] = "training"
    config: Annotated[dict[str, Any], AfterValidator(_plain)] = {}


def seeds_in(config: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that are called `seed`, such as train.seed or env_seed."""
    return {name: value for name, value in flattened(config) if _SEED.search(name) and isinstance(value, int | str)}


def without_seeds(text: str, seeds: Sequence[Any]) -> str:
    """For the seed 3, gru-seed3 and runs/gru/3 become gru and runs/gru."""
    for seed in map(re.escape, map(str, seeds)):
        named = rf"[-_./ ]?(seed|(?<![a-z])s)[-_=]?0*{seed}(?![0-9])"
        text = re.sub(rf"{named}|[-_/]0*{seed}/?$", "", text, flags=re.IGNORECASE)
    return text


class Logged(RunKind[LoggedParams]):
    title = "Logged training"
    description = "A training in your own script. It is not launched: the script calls rollyard.init()."
    params = LoggedParams
    trains, in_menu, on_workers = True, False, False
    curves = {"loss": Curve("loss", smooth=True)}

    def form_model(self, values: Mapping[str, Any]) -> type[LoggedParams]:
        raise BadParameters({"kind": f"{_ITS_OWN_SCRIPT} Call rollyard.init() there."})

    def retry_obstacle(self, run: Run) -> str:
        return f"{_ITS_OWN_SCRIPT} To go on, start the script with rollyard.init(resume={run.pk})."

    def curve(self, metric: str) -> Curve:
        return Curve(metric, smooth=True)

    def metrics(self, run: Run) -> Mapping[str, Sequence[int]]:
        return {name: series["gaps"] for name, series in run.logged.series.items()}

    def config(self, run: Run) -> dict[str, Any]:
        return run.params["config"]

    def training_settings(self, run: Run) -> dict[str, Any]:
        """Nothing here knows what the script does, so its name, its owner and its commit count as settings too."""
        config = run.params["config"]
        seeds = seeds_in(config)
        values = list(dict.fromkeys(seeds.values()))
        settings = {name: value for name, value in flattened(config) if name not in seeds}
        own = {"name": run.logged.given_name, "dataset": run.params["dataset"], "steps": run.params["steps"]}
        if not values:  # so no other training is known to differ from it by only a seed
            own["name"] = run.params["name"]
        settings = {f"config.{name}" if name in own else name: value for name, value in settings.items()} | own
        commits = [each.short_commit for each in provenance.of_run(run, details=False) if each.commit]
        return {
            **{name: without_seeds(each, values) if isinstance(each, str) else each for name, each in settings.items()},
            "logged by": run.owner and run.owner.username,
            "commit": ", ".join(dict.fromkeys(commits)) or None,
            "seed": values[0] if len(values) == 1 else ", ".join(map(str, seeds.values())) or None,
        }

    def page_context(self, run: Run) -> dict[str, Any]:
        training = run.logged
        gaps = sorted((series["gaps"][0], name) for name, series in training.series.items() if series["gaps"])
        context = checkpoints_context(run)
        return context | {
            "training": training,
            "config": [(name, _as_written(value)) for name, value in flattened(run.params["config"])],
            "shown_elsewhere": ["config"],
            "gaps": gaps[:_GAPS_NAMED],
            "more_gaps": len(gaps[_GAPS_NAMED:]),
            "live": context["live"] or training.vanished,
        }


def _as_written(value: Any) -> str:
    return value if isinstance(value, str) else repr(value)
